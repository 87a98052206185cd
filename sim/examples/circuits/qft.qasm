// The Fourier transform of a state with period 4 has four equal peaks: only the top two bits vary.
OPENQASM 3.0;
include "stdgates.inc";

const int n = 12;
qubit[n] q;
bit[n] c;

h q[2:n - 1];

for int target in [n - 1:-1:0] {
  h q[target];
  for int control in [target - 1:-1:0] {
    cp(pi / 2 ** (target - control)) q[control], q[target];
  }
}
for int i in [0:n / 2 - 1] {
  swap q[i], q[n - 1 - i];
}

c = measure q;
