// Package deduphttp keeps a repeated HTTP request from running its handler again.
//
// It cannot make a handler's effect happen exactly once. If the process dies after
// the effect, or the handler answers with a failure after it, a retry runs the handler again.
//
// There are four modes, each a plain func(http.Handler) http.Handler:
//
//   - [Lock] refuses the same request for a short window, and needs nothing of the client.
//   - [Form.Protect] lets a form be sent once, with a token that the server put into it.
//   - [Idempotency] gives each retry with the same Idempotency-Key the first response.
//   - [Webhook] handles each event of a sender once, by its id.
//
// In all of them, GET, HEAD, OPTIONS, TRACE and QUERY pass through. Other requests are
// read in full before anything is claimed, and the handler gets the same bytes. A client
// that hangs up does not cancel the handler, though a deadline from outer middleware
// does. A refusal is a [Problem].
//
// Each mode says what becomes of its key when the handler fails. The comment of package
// middleware/internal/outcome has all of those rules side by side.
//
// To see what a mode would refuse before it refuses anything, pass [ReportOnly].
//
// [Transport] is the client's side: it sends a key, and retries with it.
//
// The constructors panic on a wrong argument, as [http.Handle] does.
package deduphttp
