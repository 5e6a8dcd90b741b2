package deduphttp

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"io"
	"mime"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/outcome"
	"github.com/dedup/dedup/middleware/internal/retry"
)

// Transport is only for servers that honour the Idempotency-Key header, such as one with [Idempotency]. On any
// other, its retries repeat effects. A caller that retries by itself must set the key, or each of its tries gets a new one.
//
// It gives each request but GET, HEAD, OPTIONS, TRACE and QUERY a random key, unless that has one. It sends the request again,
// with the same key, after a connection that failed or was lost, a 502, 503 or 504, and the 409 of a request that is
// still in flight. It obeys Retry-After and Stripe-Should-Retry. It never retries a replay, nor a failure of which the server
// says that its handler ran, unless the route is [Resumable].
//
// Each host has a budget of retries, so that an outage does not multiply its load. The budgets belong to the Transport, so make
// one and share it. When the budget is spent, or the time of [RetryFor] or of the request's context would be over before the
// next try, Transport returns what the last one gave. The request may then have taken effect.
//
// A request whose body has no GetBody is sent once. For any other, Transport reads up to 512 KiB of the response before it
// returns, so that a connection which breaks there is retried too. A text/event-stream is not held back in this way.
//
// A nil base is [http.DefaultTransport]. To give up on a single try, set its ResponseHeaderTimeout.
func Transport(base http.RoundTripper, opts ...TransportOption) http.RoundTripper {
	t := &transport{base: base, retryFor: retry.DefaultLimit}
	if base == nil {
		t.base = http.DefaultTransport
	}
	for _, opt := range opts {
		opt(t)
	}
	t.policy = retry.NewPolicy(t.retryFor)
	return t
}

// A TransportOption configures a [Transport].
type TransportOption func(*transport)

// RetryFor sets for how long after the first try another may begin. The default is a minute.
func RetryFor(d time.Duration) TransportOption {
	require(d >= 0, "RetryFor is %v, and must not be negative", d)
	return func(t *transport) { t.retryFor = d }
}

type transport struct {
	base     http.RoundTripper
	retryFor time.Duration
	policy   *retry.Policy
}

// CloseIdleConnections lets the method of that name of an http.Client reach the base.
func (t *transport) CloseIdleConnections() { (&http.Client{Transport: t.base}).CloseIdleConnections() }

func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	if outcome.IsSafe(cmp.Or(r.Method, http.MethodGet)) {
		return t.base.RoundTrip(r)
	}
	r = withKey(r)
	hasBody := r.Body != nil && r.Body != http.NoBody
	if hasBody && r.GetBody == nil {
		return t.base.RoundTrip(r)
	}
	call := t.policy.Start(r.URL.Scheme + "://" + strings.ToLower(r.URL.Host))
	last := t.try(r, r.Body)
	if last.outcome == retry.Disconnected && r.Context().Err() == nil && hasWrongLength(r) {
		return last.resp, last.err
	}
	for {
		isDue, err := call.AwaitRetry(r.Context(), last.outcome, last.retryAfter)
		if err != nil {
			last.discard()
			return nil, err
		}
		if !isDue {
			return last.resp, last.err
		}
		body := r.Body
		if hasBody {
			body, err = r.GetBody()
			if err != nil {
				return last.resp, last.err
			}
		}
		last.discard()
		last = t.try(r, body)
	}
}

// withKey returns a copy of r that has a key. It is a copy since a RoundTripper must not change its request.
func withKey(r *http.Request) *http.Request {
	r = r.Clone(r.Context())
	for name, values := range r.Header {
		if !strings.EqualFold(name, keyHeader) {
			continue
		}
		if strings.TrimSpace(strings.Join(values, "")) != "" {
			return r
		}
		delete(r.Header, name)
	}
	if r.Header == nil {
		r.Header = http.Header{}
	}
	// An http.Client builds a redirected request from its caller's headers, which never had our key.
	// The key must stay the same, since an earlier try may have had its effect.
	var redirected string
	if r.Response != nil && r.Response.Request != nil {
		redirected = r.Response.Request.Header.Get(keyHeader)
	}
	// The IETF draft defines the header as a string of RFC 9651, which has quotes.
	r.Header.Set(keyHeader, cmp.Or(redirected, `"`+rand.Text()+`"`))
	return r
}

// A tryResult has either a response or an error.
type tryResult struct {
	resp       *http.Response
	err        error
	outcome    retry.Outcome
	retryAfter time.Duration
}

func (r tryResult) discard() {
	if r.resp != nil {
		_ = r.resp.Body.Close() // it has been read, or its connection is not worth keeping
	}
}

// try sends r once.
func (t *transport) try(r *http.Request, body io.ReadCloser) tryResult {
	var connected atomic.Bool
	trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }}
	attempt := r.Clone(httptrace.WithClientTrace(r.Context(), trace))
	attempt.Body = body
	resp, err := t.base.RoundTrip(attempt)
	if err != nil {
		return tryResult{err: err, outcome: retry.OutcomeOfError(err, connected.Load())}
	}
	// This comes before the body is read, since not even a body that breaks off is a reason to run the handler twice.
	if forbidsRetry(resp) {
		return tryResult{resp: resp, outcome: retry.Final}
	}

	result := tryResult{resp: resp, outcome: outcomeOfResponse(resp)}
	if result.outcome != retry.Final {
		result.retryAfter = retryAfterOf(resp.Header)
	}
	err = readAhead(resp)
	if err != nil {
		result.resp = nil
		result.err = err
		if result.outcome == retry.Final {
			const wasConnected = true
			result.outcome = retry.OutcomeOfError(err, wasConnected)
		}
	}
	return result
}

// readAhead reads as much of the body as a server would replay, and puts it back. After an error the body is closed.
func readAhead(resp *http.Response) error {
	mediaType, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
	if resp.Body == nil {
		resp.Body = http.NoBody // a base may leave it nil, which an http.Client would mend in this way
	}
	if resp.StatusCode == http.StatusSwitchingProtocols || mediaType == "text/event-stream" {
		return nil
	}
	const most = dedup.MaxResult + 1
	start, err := readAll(io.LimitReader(resp.Body, most), min(resp.ContentLength, most))
	if err != nil {
		_ = resp.Body.Close() // err says more
		return err
	}
	resp.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(start), resp.Body), resp.Body}
	return nil
}
