package deduphttp

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/middleware/internal/digest"
	"github.com/dedup/dedup/middleware/internal/idemkey"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// Idempotency runs the handler once for each Idempotency-Key of a caller, method and path. A retry gets
// the first status, body, headers, cookies and trailers, and "Idempotent-Replayed: true". It never gets
// hop-by-hop headers or those of outer middleware, and no cookies if the caller is [Everyone].
//
// A request without a key gets a 400. One whose key is in use gets a 422 if its host,
// query or body differs, and else a 409 while the first is still running.
//
// A status of 401, 408, 425, 429 or 5xx frees the key for a retry; [Keep] and [Discard] change that. Such a
// response has the header "Dedup-Ran", so that [Transport] does not resend it unless the route is [Resumable].
//
// A handler that panics, or whose context ends before it has given a response that is kept, may have had its effect.
// Its key stays, and its duplicates get a 410. So do those of a response over [dedup.MaxResult], of a hijacked connection,
// and of a body that does not match its Content-Length. [dedup.Fence] and [dedup.StepKey] work on the handler's context.
// Put recovery and timeouts outside this middleware. Inside, they can turn a panic into an ordinary failure, which frees the key.
//
// gRPC, gRPC-Web and the streams of Connect get a 415, since their failures are 200s. Use dedupgrpc or dedupconnect for them.
// Unary calls of the Connect protocol work, but dedupconnect knows their schema, and so compares them exactly.
func Idempotency(g *dedup.Guard, caller Caller, opts ...IdempotencyOption) func(http.Handler) http.Handler {
	i := &idempotency{}
	i.route = newRoute(g, caller)
	i.mode = i
	i.retention = g.Settings().Retention
	i.retryAfter = time.Second
	i.apply(opts)
	require(!i.keepServerErrors || !i.isResumable(),
		"Resumable does not go with KeepServerErrors: a 5xx that is kept would leave its steps unfinished for good")
	require(!i.keepServerErrors || i.keep == nil, "Keep and KeepServerErrors exclude each other")
	return i.middleware
}

type idempotency struct{ keyedRoute }

// idempotencyOnly holds the options that do not apply to a [Webhook].
type idempotencyOnly struct {
	keyFrom          func(*http.Request) string
	scope            digest.Scope
	fields           []string // sorted
	keepServerErrors bool
}

// KeyFrom takes the key from elsewhere than the Idempotency-Key header, such as another
// header or a form field. key may read the body, and returns "" if there is none.
func KeyFrom(key func(*http.Request) string) IdempotencyOption {
	require(key != nil, "the function of KeyFrom is nil")
	return keyedOption(func(k *keyedRoute) { k.keyFrom = key })
}

// CompareFields takes a request for a retry if these fields are the same, whatever else its query and body hold,
// as for a client that sends the time in each try. It finds them as [Fields] does, and a request without one gets a 400.
// With no names, neither query nor body counts.
//
// To add it to a route, or to change it, gives the retries of earlier requests a 422.
func CompareFields(names ...string) IdempotencyOption {
	require(!slices.Contains(names, ""), "CompareFields has an empty name")
	return keyedOption(func(k *keyedRoute) {
		k.scope = digest.NamedFields
		k.fields = union(k.fields, names)
	})
}

// KeepServerErrors replays a 5xx too, for a handler that may fail after its effect.
func KeepServerErrors() IdempotencyOption {
	return keyedOption(func(k *keyedRoute) { k.keepServerErrors = true })
}

const keyHeader = "Idempotency-Key"

// idempotencyMode is the first part of a key.
const idempotencyMode = "http"

func (i *idempotency) handle(w http.ResponseWriter, req *request, next http.Handler) error {
	id := i.idOf(req.copyWith(req.ctx))
	if err := i.prepare(req, id); err != nil {
		return err
	}
	first, err := i.runOnceForContent(w, req, next)
	switch {
	case err != nil:
		return i.refusalFor(req, err)
	case first != nil:
		return first.replayTo(w, req.Header)
	default:
		return nil // the handler has answered
	}
}

// prepare sets the request's key, without asking the store.
func (i *idempotency) prepare(req *request, id sentID) error {
	if i.isBodyTaken(req.Request, req.body) {
		return digest.ErrBodyTaken
	}
	if id.refusal != nil {
		return id.refusal
	}
	key, err := req.key(idempotencyMode, id.text)
	if err != nil {
		return err
	}
	req.setKey(call.KindDo, key)
	if req.holdsKeyAlready() {
		return errReentry
	}
	if hidesFailure(req.Request) {
		return newProblem(ProblemUnsupportedProtocol)
	}
	return nil
}

// refusalFor words the Guard's answers that mean something of their own in this mode, and returns any other as it is.
func (*idempotency) refusalFor(req *request, err error) error {
	switch {
	case errors.Is(err, dedup.ErrMismatch):
		return mismatchOf(req.Request)
	case errors.Is(err, dedup.ErrNoResult):
		return newProblem(ProblemNoResponse)
	default:
		return err
	}
}

func (i *idempotency) rule() digest.Rule {
	return digest.Rule{Scope: i.scope, Fields: i.fields, Headers: i.headers, MaxBody: i.maxBody}
}

// runOnceForContent is [keyedRoute.runOnce], with the key tied to the request's digest and host.
func (i *idempotency) runOnceForContent(w http.ResponseWriter, req *request, next http.Handler) (*response, error) {
	host := call.NewHost(i.hostOf(req))
	rule := i.rule()
	current, err := digest.Of(req.Request, req.body, rule)
	if err != nil {
		return nil, err
	}
	first, err := i.runOnce(w, req, next, dedup.Fingerprint(current.Sum), host)
	if !errors.Is(err, dedup.ErrMismatch) || !current.DiffersInVersion1 {
		return first, err
	}

	// The stored record may be of this same request, with the digest of format version 1.
	rule.Version1 = true
	older, err := digest.Of(req.Request, req.body, rule)
	if err != nil {
		return nil, err
	}
	return i.runOnce(w, req, next, dedup.Fingerprint(older.Sum), host)
}

func (i *idempotency) planCheck(req *request, id sentID) (plan, error) {
	if err := i.prepare(req, id); err != nil {
		return plan{}, err
	}
	var content digest.Digest
	host := call.NewHost(i.hostOf(req))
	return plan{
		order: req.claimed,
		digest: func(body []byte) (err error) {
			content, err = digest.Of(req.Request, body, i.rule())
			return err
		},
		ask: func(ctx context.Context, c *check) error {
			err := i.checkOnce(ctx, c, req.claimed, dedup.Fingerprint(content.Sum), host)
			return i.refusalFor(req, err)
		},
	}, nil
}

// verdict is the two columns for Idempotency in the table of package outcome.
func (i *idempotency) verdict(ending outcome.Ending, status int, header http.Header) outcome.Verdict {
	switch {
	case ending.HasResponse() && i.keepsResponse(status, header):
		return outcome.Keep
	case ending == outcome.Failed && i.keepServerErrors:
		return outcome.Keep
	case ending.IsInDoubt() && !i.isResumable():
		return outcome.Unknown
	default:
		return outcome.Free
	}
}

func (i *idempotency) keepsResponse(status int, header http.Header) bool {
	isServerError := status >= http.StatusInternalServerError
	switch {
	case isServerError && i.isResumable():
		return false // the retry must be able to finish the steps
	case i.keep != nil:
		return i.keep(status, header)
	case isServerError:
		return i.keepServerErrors
	default:
		return !slices.Contains(transientStatuses, status)
	}
}

// transientStatuses are those below 500 after which the same request may succeed.
var transientStatuses = []int{http.StatusUnauthorized, http.StatusRequestTimeout, http.StatusTooEarly, http.StatusTooManyRequests}

func (i *idempotency) idOf(r *http.Request) sentID {
	values := r.Header.Values(keyHeader)
	if i.keyFrom != nil {
		values = []string{i.keyFrom(r)}
	}
	text, err := idemkey.Parse(values...)
	isMissing := errors.Is(err, idemkey.ErrMissing)
	switch {
	case isMissing && i.keyFrom == nil:
		return sentID{refusal: problemf(ProblemMissingKey, "This request needs an Idempotency-Key header.")}
	case isMissing:
		return sentID{refusal: newProblem(ProblemMissingKey)}
	case err != nil:
		return sentID{refusal: problemf(ProblemInvalidKey, "The request was not processed: %v.", err)}
	default:
		return sentID{text: text}
	}
}

func (*idempotency) isBodyTaken(r *http.Request, body []byte) bool {
	return digest.IsBodyTaken(r, body)
}

// Peek is [dedup.Peek] for a request that went through [Idempotency], such as a payment whose status
// a client asks for. It takes what the [Caller] said of that request, its method, its path as the client
// sent it, and its idempotency key. The Value of a request that is done writes the first response.
// If there is none, the error is [dedup.ErrNoResult], and also [dedup.ErrUnknownOutcome] if the handler was cut short.
//
// Take caller from what you have authenticated, since whoever names another's gets their response.
// Peek does not compare hosts. Where the host names a tenant, it must be part of the caller.
func Peek(ctx context.Context, g *dedup.Guard, caller, method, path, idempotencyKey string) (dedup.Progress[http.Handler], error) {
	var p dedup.Progress[http.Handler]
	id, err := idemkey.Parse(idempotencyKey)
	if err != nil {
		return p, fmt.Errorf("%w: %w", dedup.ErrInvalid, err)
	}
	u, err := url.ParseRequestURI(path)
	if err != nil || caller == "" || method == "" {
		return p, fmt.Errorf("%w: Peek needs a caller, a method, and a path that starts with a slash", dedup.ErrInvalid)
	}
	req := request{Request: &http.Request{Method: method, URL: u}, caller: caller}
	key, err := req.key(idempotencyMode, id)
	if err != nil {
		return p, fmt.Errorf("%w: %w", dedup.ErrInvalid, err)
	}
	stored, err := dedup.Peek[[]byte](ctx, g, key)
	p.Status = stored.Status
	p.Steps = stored.Steps
	switch {
	case err != nil || p.Status != dedup.StatusDone:
		return p, err
	case len(stored.Value) == 0:
		return p, dedup.ErrNoResult
	}
	first, err := decodeResponse(stored.Value)
	if err != nil {
		return p, fmt.Errorf("%w: %w", dedup.ErrNoResult, err)
	}
	p.Value = first
	return p, nil
}
