package deduphttp

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/middleware/internal/digest"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// The defaults of a Webhook fit Stripe, GitHub, Shopify and Standard Webhooks.
const (
	// webhookRetention outlasts the longest redelivery: Stripe resends an event on request for 30 days.
	// The rest leaves room for its 3 days of automatic retries after that.
	webhookRetention = 35 * 24 * time.Hour

	// webhookMaxBody is above GitHub's limit of 25 MB. GitHub does not retry, so a 413 would lose the event.
	//
	// The body does not count, and is still read in full before the claim. A sender hangs up after 5 or 10 s,
	// and a handler that read from the connection after that would find its event cut off.
	webhookMaxBody = 32 << 20
)

// Webhook runs the handler for an event until it has once answered with a 2xx. source names the sender,
// such as "stripe". id returns the event's id, or "" if there is none, and may read the body.
//
// Verify the sender's signature in middleware outside this one. Otherwise anyone who knows an event's id gets its response.
//
// An event is done for the host and path that have handled it; see [AnyHost]. Its query and body do not count, since senders change
// an event's envelope between deliveries. A duplicate of a finished event gets its 2xx again, or an empty 200 if that could not be kept.
// A duplicate of a running event gets a 409, so that the sender tries again. Any response but a 2xx frees the event, and so does a panic.
//
// A sender that hangs up does not cancel the handler. GitHub never retries by itself, so have its failed deliveries redelivered.
//
// The default [Retention] is 35 days, or the Guard's if that is longer, and the default [MaxBody] is 32 MiB.
// The 409 has no Retry-After unless you pass [RetryAfter]. [KeyFrom], [KeepServerErrors], [CompareFields]
// and [CompareHeaders] do not apply. All else is as with [Idempotency].
func Webhook(g *dedup.Guard, source string, id func(*http.Request) string, opts ...IdempotencyOption) func(http.Handler) http.Handler {
	require(source != "", "the source of the Webhook is empty")
	require(id != nil, "the id function of the Webhook is nil")
	h := &webhook{source: source, id: id}
	h.route = newRoute(g, Everyone)
	h.mode = h
	h.retention = max(webhookRetention, g.Settings().Retention)
	h.maxBody = webhookMaxBody
	// A sender has only a few retries, spread over hours or days. One that obeyed a short Retry-After
	// would spend them all while one slow handler runs, and the event would be lost if that then failed.
	h.retryAfter = 0
	h.apply(opts)
	require(h.keyFrom == nil, "KeyFrom does not go with a Webhook, which has its id function")
	require(!h.keepServerErrors, "KeepServerErrors does not go with a Webhook, which keeps only a 2xx")
	require(h.scope == digest.WholePayload && h.headers == nil,
		"CompareFields and CompareHeaders do not go with a Webhook, which compares nothing")
	return h.middleware
}

type webhook struct {
	keyedRoute
	source string
	id     func(*http.Request) string
}

func (h *webhook) handle(w http.ResponseWriter, req *request, next http.Handler) error {
	id := h.idOf(req.copyWith(req.ctx))
	d, err := h.deliveryOf(req, id)
	if err != nil {
		return err
	}
	key, err := d.key(req.ctx, h.guard, h.retention)
	if err != nil {
		return err
	}
	req.setKey(call.KindDo, key)
	if req.holdsKeyAlready() {
		return errReentry
	}

	first, err := h.runOnce(w, req, next)
	switch {
	case errors.Is(err, dedup.ErrNoResult):
		acknowledge(w)
	case err != nil:
		return err
	case first != nil:
		if err := first.replayTo(w, req.Header); err != nil {
			acknowledge(w)
		}
	}
	return nil
}

// deliveryOf does not ask the store.
func (h *webhook) deliveryOf(req *request, id sentID) (delivery, error) {
	if h.isBodyTaken(req.Request, req.body) {
		return delivery{}, digest.ErrBodyTaken
	}
	if id.refusal != nil {
		return delivery{}, id.refusal
	}
	if hidesFailure(req.Request) {
		return delivery{}, newProblem(ProblemUnsupportedProtocol)
	}
	d := delivery{source: h.source, id: id.text, path: req.path(), host: h.hostOf(req)}
	if len(d.longestKey()) > dedup.MaxKey-len("-owner") {
		return delivery{}, problemf(ProblemInvalidKey, "The event's id, source, host and path are over the limit of %d bytes.", dedup.MaxKey)
	}
	return d, nil
}

func (h *webhook) planCheck(req *request, id sentID) (plan, error) {
	d, err := h.deliveryOf(req, id)
	if err != nil {
		return plan{}, err
	}
	d.isReportOnly = true
	return plan{order: dedup.Key("webhook", d.source, d.id), ask: func(ctx context.Context, c *check) error {
		key, err := d.key(ctx, h.guard, h.retention)
		if err != nil {
			return err
		}
		err = h.checkOnce(ctx, c, key)
		if errors.Is(err, dedup.ErrNoResult) {
			return nil // the sender would be acknowledged
		}
		return err
	}}, nil
}

// acknowledge answers for a finished event whose response cannot be replayed. The sender needs only to know that the
// event has arrived. The 410 of [Idempotency] would tell a sender of Standard Webhooks to disable the endpoint.
func acknowledge(w http.ResponseWriter) {
	empty := response{status: http.StatusOK}
	empty.replay(w)
}

// verdict is the column for Webhook in the table of package outcome. It is never Unknown, which could lose the event.
func (h *webhook) verdict(ending outcome.Ending, status int, header http.Header) outcome.Verdict {
	if !ending.HasResponse() || status/100 != 2 {
		return outcome.Free
	}
	if h.keep != nil && !h.keep(status, header) {
		return outcome.Free
	}
	return outcome.Keep
}

func (h *webhook) idOf(r *http.Request) sentID {
	text := h.id(r)
	if text == "" {
		return sentID{refusal: problemf(ProblemMissingKey, "This event has no id.")}
	}
	return sentID{text: text}
}

// isBodyTaken is stricter than in other modes, because an event that is marked as done on an empty body is lost.
// If nothing is left of a body of unknown length, it may have been sent empty. But a sender would not give an empty body a type.
func (*webhook) isBodyTaken(r *http.Request, body []byte) bool {
	if r.ContentLength < 0 && len(body) == 0 && r.Header.Get("Content-Type") != "" {
		return !digest.HasParsedForm(r, body)
	}
	return digest.IsBodyTaken(r, body)
}
