kvkeep_test(gate LIBRARIES kvkeep_gate)
