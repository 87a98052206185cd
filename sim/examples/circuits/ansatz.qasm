// Two layers of QAOA for the maximum cut of a ring. Its four inputs are each shared by many gates.
OPENQASM 3.0;
include "stdgates.inc";

input float gamma1;
input float beta1;
input float gamma2;
input float beta2;

const int n = 6;
qubit[n] q;

def layer(float gamma, float beta, qubit[n] ring) {
  for int i in [0:n - 1] {
    rzz(2 * gamma) ring[i], ring[(i + 1) % n];
  }
  rx(2 * beta) ring;
}

h q;
layer(gamma1, beta1, q);
layer(gamma2, beta2, q);
