// Package dedupgin keeps a repeated request from running its Gin handler again.
//
// It cannot make a handler's effect happen exactly once. If the process dies after
// the effect, or the handler reports a failure after it, a retry runs the handler again.
//
// The modes, options, refusals and stored keys are those of [deduphttp]. What Gin adds is this:
//
//   - A handler that calls c.Error or c.AbortWithError and writes no body has failed, whatever its status.
//     Outer middleware renders the error, and nothing is stored. A retry runs the handler again,
//     or gets a 410 under [deduphttp.KeepServerErrors]. To have a 402 replayed, write it with c.JSON.
//   - [dedup.Step], [dedup.StepKey] and [dedup.Fence] take c.Request.Context(). They take
//     c itself only if the engine has ContextWithFallback, and otherwise give [dedup.ErrInvalid].
//   - A refusal or a replay aborts the chain.
package dedupgin
