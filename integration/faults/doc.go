// Package faults has only tests. They run Guards against real clusters while
// replies get lost, servers die or freeze and the network splits, and check the
// history of all calls for a second winner or a lost record.
//
// Four clients contend for locks, tokens, results, fences, steps and states. Meanwhile the suite loses replies, kills
// the leader, freezes a node, cuts off a minority, restarts everything, and fails SQL servers over. Faults come one at
// a time, and last for 1 to 5 s.
//
// Records last longer than the test, and at its end every key is called once more, so a lost record shows as a
// second winner. A node that is frozen or cut off is a leader at least half of the time. The seed decides the
// faults and each caller's choices, but the timing is real, so no two runs are the same.
//
// Beside those calls, each client runs, cancels, peeks at and resumes tasks. At the end the clients only peek,
// so Resume alone must end each task that was accepted.
//
// github.com/anishathalye/porcupine checks each key's history, in which a call without an answer may take effect at any
// later time. A run fails if a history is illegal, or if the checker runs out of time. Illegal histories are drawn in the
// checkout's folder artifacts.
//
// A run also fails if too few calls were answered. Before it gives up on those, it goes on for up to six more
// minutes, or for an hour in the long run.
//
// A plain run injects each kind of fault once. `make faults` is the long run.
package faults
