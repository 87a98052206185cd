// A GHZ state: all zeros or all ones, each half of the time.
OPENQASM 3.0;
include "stdgates.inc";

const int n = 20;
qubit[n] q;
bit[n] c;

h q[0];
cx q[0], q[1:n - 1];
c = measure q;
