// Teleports a state and then undoes its preparation, so `check`, the leftmost bit of each outcome, is always 0.
OPENQASM 3.0;
include "stdgates.inc";

gate prepare a {
  ry(1.1) a;
  rz(0.4) a;
}

qubit message;
qubit[2] pair;
bit[2] sent;
bit check;

prepare message;
h pair[0];
cx pair[0], pair[1];

cx message, pair[0];
h message;
sent[0] = measure message;
sent[1] = measure pair[0];

if (sent[1]) x pair[1];
if (sent[0]) z pair[1];

inv @ prepare pair[1];
check = measure pair[1];
