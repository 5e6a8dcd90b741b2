// Package dedupecho keeps a repeated request from running its Echo handler again.
// It is for Echo 5. For Echo 4, use dedupecho4, which has the same API.
//
// It cannot make a handler's effect happen exactly once. If the process dies after
// the effect, or the handler reports a failure after it, a retry runs the handler again.
//
// The modes, options, refusals and stored keys are those of [deduphttp]. What Echo adds is this:
//
//   - A handler that returns an error in place of a response has failed, whatever the error's status.
//     The error goes on to outer middleware and the HTTPErrorHandler, and nothing is stored. A retry runs the
//     handler again, or gets a 410 under [deduphttp.KeepServerErrors]. To have a 402 replayed, write it with c.JSON.
//   - [dedup.Step], [dedup.StepKey] and [dedup.Fence] take c.Request().Context().
package dedupecho
