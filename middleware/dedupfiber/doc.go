// Package dedupfiber keeps a repeated request from running its Fiber handler again. It is for Fiber 3.
//
// It cannot make a handler's effect happen exactly once. If the process dies after
// the effect, or the handler reports a failure after it, a retry runs the handler again.
//
// The modes, options, refusals and stored keys are those of [deduphttp]. What Fiber adds is this:
//
//   - A handler that returns an error has failed, whatever the error's status. The error goes on to
//     outer middleware and the ErrorHandler, and nothing is stored. A retry runs the handler again,
//     or gets a 410 under [deduphttp.KeepServerErrors]. To have a 402 replayed, write it with c.JSON.
//   - [dedup.Step], [dedup.StepKey] and [dedup.Fence] take c.Context(). With c itself they give [dedup.ErrInvalid].
//   - A streamed response is read to its end before any of it is sent, and fails beyond 32 MiB.
//     Only one whose size is given, and is over [dedup.MaxResult], goes out as it is read.
package dedupfiber
