// Package sim tests real Guards against a simulated server, network and clock. It has only tests.
//
// It does not test any real store, shards, large journals and replays, MaxRun, Forget, or Close under load. The simulated server
// never loses a write, and its clock never jumps. A paused Guard's timers still fire, as they would not in a real pause.
// docs/internals/testing.md says how to run it.
//
// A seed picks a scenario: the server's capacity, the Guards, the callers and the faults. The faults are overload, narrow
// links, lost, late and doubled messages, stalls, pauses, crashes and a move between stores. The run
// takes place in a testing/synctest bubble, where a minute passes in a fraction of a second.
//
// The checks are the promises of docs/guide/guarantees.md, and that a healthy store loses no lease or result.
// To show that they can fail, `make sim-bugs` plants small bugs in the source, one at a time through go test -overlay.
// It requires a named check to catch each.
//
// To replay a seed:
//
//	go test ./internal/sim -run TestPromisesHold -seed 7 -seeds 1 -trace /tmp/trace
//
// Most seeds repeat exactly. One with a plain store may take several tries, since such a store has no Shard hook at
// which the scheduler could order its calls. Nor can the scheduler order the goroutines that one batch wakes.
//
// Read the files in this order:
//
//	scenario_test.go   what a seed decides, and the phases of a run
//	world_test.go      one run, from its first caller to its last check
//	scheduler_test.go  the order of all that happens at one instant
//	link_test.go       a Guard's store: the way to the server and back, with its faults
//	server_test.go     the records, and the line in front of them
//	arrivals_test.go   who calls, and when
//	callers_test.go    what callers do with a Guard
//	holds_test.go      the checks of one holder and rising fences
//	steps_test.go      resumable calls, and their checks
//	batches_test.go    batches, and their checks
//	checks_test.go     the other checks
//	bugs_test.go       the planted bugs that show that the checks can fail
//
// Tasks have seeds of their own, in TestTaskPromisesHold. Four in five are a move, up to its last deploy, and in half of
// those a closed copy may expire before its twin is read. They run on the same scheduler, link and server:
//
//	lists_test.go         how a store lists
//	taskscenario_test.go  what such a seed decides
//	taskworld_test.go     one run: the processes, the last deploy of a move, and the person on call
//	taskclients_test.go   who calls Do, Cancel and Peek, and when
//	taskwork_test.go      a task's attempts and steps, and their checks
//	taskledger_test.go    what is known of each key, and the checks of the answers
//	taskbugs_test.go      the planted bugs of tasks
package sim
