// Package outcome is where to read how a protected request's outcome is decided, in every mode, framework and protocol.
//
// A mode is one of deduphttp's middlewares: Idempotency, Webhook, Lock or Form. It claims a key, runs the handler, and
// then decides what becomes of the key. If it cannot claim the key, it replays, refuses, or with FailOpen runs
// the handler unprotected, and nothing below applies.
// Otherwise there are three steps: the facts are gathered, they give an [Ending], and the mode turns that into a [Verdict].
//
// # 1. Facts
//
// Each protected request has one [Outcome], which all modes on its route share. The mode sees the status and a panic
// for itself. What a response does not show is reported to the Outcome:
//
//	Who                    Reports
//	the handler            Discard: it has failed and may run again, whatever its status
//	a framework's adapter  Fail: the handler has returned an error, which is rendered after the mode has returned
//	                       LoseBody: the response has a body that the mode cannot see
//	a mode or an adapter   Cancel: the handler's context has ended
//	an inner mode          Refuse: it has answered in place of the handler
//	the response's writer  CheckPanic, CheckTimeout: recovery or a TimeoutHandler inside the mode is answering for the handler
//
// Middleware inside the mode can hide a panic or a timeout from these checks, as by turning it into an error or a 4xx,
// or by recovering after the handler has written its status. That then counts as the handler's own answer,
// which is why recovery and timeouts belong outside.
//
// A client that hangs up is no fact at all. The body is read before the claim, the handler's context is detached from
// the connection, and writes seem to succeed for as long as the response is small enough to store. The context does end
// at a deadline from middleware, at the Guard's MaxRun or Close, and when the lease is lost. Under a Lock with FailOpen, only
// a deadline ends it.
//
// # 2. The ending
//
// [Outcome.Finish] takes the first of these that applies:
//
//	Discarded        Discard was called, even if a panic or a cancellation followed.
//	CutShort         A panic reached the mode. Or the context ended, and the handler gave no answer, a 499, or an error to its framework.
//	Refused          An inner mode refused the request, so the handler has not run.
//	Failed           The handler returned an error to its framework.
//	AnsweredInDoubt  There is a response, but the context had ended, or a panic is known to have been recovered inside the mode.
//	Answered         There is a response. A handler that returns without one has given net/http's 200.
//
// # 3. The verdict
//
// [Keep] stores the response, and each retry gets it. [Free] lets a retry run the handler again. [Unknown] says that the
// handler may or may not have had its effect: the key stays taken for the retention, and a retry gets a 410.
//
//	                 Idempotency           with Resumable        Webhook               Lock
//	Discarded        Free                  Free                  Free                  Free
//	CutShort         Unknown               Free                  Free                  Free
//	Refused          Free                  Free                  Free                  Free
//	Failed           Free (a)              Free                  Free                  Free
//	AnsweredInDoubt  Keep, else Unknown    Keep, else Free       Keep, else Free       Keep, else Free
//	Answered         Keep, else Free       Keep, else Free       Keep, else Free       Keep, else Free
//
//	keeps a status   below 500, but for    the same              that is a 2xx         below 400, unless
//	                 401, 408, 425, 429                                                grpc-status says failure
//	the user's Keep  replaces that rule    but never for a 5xx   can turn a 2xx down   replaces it (KeepLock)
//
//	"Keep, else" means Keep if the response has a status that the mode keeps.
//	(a) With KeepServerErrors it is Keep, and so is any 5xx.
//
// Resumable may free a key that is in doubt, since the retry skips the steps that are recorded. A Webhook must, since
// an event has to be handled at least once. For a Lock, Keep means that the lock holds for its window. A Form has no verdict:
// its token is spent before the handler runs, and a response that shows a failure carries the next token.
//
// A key can be kept without a response. That is so after Failed with KeepServerErrors, and if the response is over MaxResult, has lost its
// body, misses its Content-Length, or is a hijacked connection. A retry then gets a 410, or an empty 200 from a Webhook.
// A Webhook frees the event of a hijacked connection, which has no 2xx.
// If the process dies, or the store does not take the verdict, the lease runs out and a retry runs the handler again.
//
// The method verdict in each mode's file is that mode's column.
//
// # Nested modes
//
// Each mode on a route reaches its own ending and verdict, the innermost first. Discard, a cancellation and a panic count
// for all of them. Fail and LoseBody count for one mode, and an adapter reports them to each in turn, since middleware
// between two modes may still render a response that the outer one can keep. Likewise an inner mode's refusal counts only if
// it is the response that reaches the outer mode. A request that meets its own key again, as after a reroute, passes through.
//
// # What the client is told
//
// The status goes out before there is a verdict. A failure of a handler that has run carries the header Dedup-Ran, unless it
// is already sure to be kept, and our clients then resend it only if the route is Resumable. A refusal carries Dedup-Refusal.
// A handler that sets either header changes nothing: the mode overwrites or removes it.
//
// # ReportOnly
//
// A mode that only reports reaches the same ending and verdict, and changes nothing for the handler or the client. It has an Outcome
// of its own, which Discard finds through [Watching]. A client that hangs up does cancel that handler, which counts by what it then answers.
//
// # Adapters
//
// The adapters for Gin, Echo and Fiber decide nothing. Each runs the rest of its chain as a [Handler] inside a mode of
// deduphttp, and reports facts. They are modules of their own, and may be built with a later root than they require.
// So what they use of this package must stay.
//
// # gRPC and Connect
//
// dedupgrpc and dedupconnect need no Outcome, since a handler's return values say it all, and they have no Discard. A client that hangs up
// does not cancel the handler there either, and nor does any deadline, not even an outer interceptor's.
// attempt.verdict in package rpc is this table:
//
//	The handler                                            Verdict   with Resumable
//	returns a response                                     Keep      Keep
//	returns a dedup.Final error, or one of the FinalCodes  Keep      Keep
//	panics, or fails after the Guard has cancelled it      Unknown   Free
//	returns any other error                                Free      Free
//
// After Unknown, a retry gets the reason UNKNOWN_OUTCOME, and after a response that could not be stored, NO_RESPONSE.
// The trailer dedup-ran does what the header Dedup-Ran does, and is also sent with a final error.
package outcome
