package dedupfiber

import (
	"html/template"
	"net/http"

	"github.com/gofiber/fiber/v3"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// A Caller says who sent a request, as c.Locals("user") may. That goes into every
// key, so take it from what you have authenticated. If it is empty, the request gets a 401.
type Caller func(fiber.Ctx) string

// Everyone is the [Caller] for a route on which all clients share one scope.
// Any client can then block or replay another's request.
func Everyone(fiber.Ctx) string { return deduphttp.Everyone(new(http.Request)) }

// Idempotency runs the handler once for each Idempotency-Key, and gives a retry
// the first response. See [deduphttp.Idempotency].
func Idempotency(g *dedup.Guard, caller Caller, opts ...deduphttp.IdempotencyOption) fiber.Handler {
	return adapt(deduphttp.Idempotency(g, onRequest(caller), opts...))
}

// Lock refuses a request with a 409 if the same caller has just sent the same one. See [deduphttp.Lock].
func Lock(g *dedup.Guard, caller Caller, prefix string, opts ...deduphttp.LockOption) fiber.Handler {
	return adapt(deduphttp.Lock(g, onRequest(caller), prefix, opts...))
}

// Webhook runs the handler for an event until it has once answered with a 2xx. id returns the event's id,
// and may read the body. Verify the sender's signature in earlier middleware. See [deduphttp.Webhook].
func Webhook(g *dedup.Guard, source string, id func(fiber.Ctx) string, opts ...deduphttp.IdempotencyOption) fiber.Handler {
	return adapt(deduphttp.Webhook(g, source, onRequest(id), opts...))
}

// Discard says that the request has failed, whatever its status, so that a retry
// runs the handler again. Call it from the handler. See [deduphttp.Discard].
func Discard(c fiber.Ctx) {
	for _, o := range outcomesOf(c) {
		o.Discard()
	}
}

// A Form issues one-time tokens, and lets each through once. See [deduphttp.Form].
type Form struct{ form *deduphttp.Form }

// NewForm returns the Form with a name such as "checkout".
func NewForm(g *dedup.Guard, caller Caller, name string, opts ...deduphttp.FormOption) *Form {
	return &Form{deduphttp.NewForm(g, onRequest(caller), name, opts...)}
}

// Protect is the middleware. It spends the request's token before the handler runs. See [deduphttp.Form.Protect].
func (f *Form) Protect(c fiber.Ctx) error { return serve(c, f.form.Protect) }

// IssueToken is a handler for scripts, which answers with a new token. See [deduphttp.Form.IssueToken].
func (f *Form) IssueToken(c fiber.Ctx) error {
	f.form.IssueToken(newClient(c), requestOf(c))
	return nil
}

// HiddenInput returns an input with a new token, for a form that is rendered on the server. Call it
// before anything is written. Its error is a *[deduphttp.Problem]. See [deduphttp.Form.HiddenInput].
func (f *Form) HiddenInput(c fiber.Ctx) (template.HTML, error) {
	out := newClient(c)
	defer out.storeHeader()
	return f.form.HiddenInput(out, requestOf(c))
}
