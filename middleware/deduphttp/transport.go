package deduphttp

import (
	"bytes"
	"cmp"
	"compress/flate"
	"compress/gzip"
	"crypto/rand"
	"errors"
	"io"
	"mime"
	"net"
	"net/http"
	"net/http/httptrace"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/ran"
	"github.com/dedup/dedup/middleware/internal/retry"
)

// Transport is only for servers that honour the Idempotency-Key header, such as one with [Idempotency]. On any
// other, its retries repeat effects. A caller that retries by itself must set the key, or each of its tries gets a new one.
//
// It gives each request but GET, HEAD, OPTIONS and TRACE a random key, unless that has one. It sends the request again,
// with the same key, after a connection that failed or was lost, a 502, 503 or 504, and the 409 of a request that is
// still in flight. It obeys Retry-After, and never retries a response that is a replay. When the time of [RetryFor] or of
// the request's context would be over before the next try, it returns what the last one gave. The request may then have taken effect.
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
}

// CloseIdleConnections lets the method of that name of an http.Client reach the base.
func (t *transport) CloseIdleConnections() { (&http.Client{Transport: t.base}).CloseIdleConnections() }

func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	if isSafe(cmp.Or(r.Method, http.MethodGet)) {
		return t.base.RoundTrip(r)
	}
	r = withKey(r)
	hasBody := r.Body != nil && r.Body != http.NoBody
	if hasBody && r.GetBody == nil {
		return t.base.RoundTrip(r)
	}
	pace, body := retry.Start(t.retryFor), r.Body
	for {
		resp, mayPass, err := t.try(r, body)
		if !mayPass {
			return resp, err
		}
		pause, hasTime := pace.Next(r.Context(), retryAfterOf(resp))
		if !hasTime {
			return resp, err
		}
		if hasBody {
			var bodyErr error
			if body, bodyErr = r.GetBody(); bodyErr != nil {
				return resp, err
			}
		}
		if resp != nil {
			_ = resp.Body.Close() // it has been read, or its connection is not worth keeping
		}
		if err := retry.Sleep(r.Context(), pause); err != nil {
			if hasBody {
				_ = body.Close() // it was never read
			}
			return nil, err
		}
	}
}

// withKey returns a copy of r, since a RoundTripper must not change its request.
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
	// A client makes each redirect from its caller's headers, which never had our key. Yet an earlier try may have had its effect.
	var redirected string
	if r.Response != nil && r.Response.Request != nil {
		redirected = r.Response.Request.Header.Get(keyHeader)
	}
	r.Header.Set(keyHeader, cmp.Or(redirected, rand.Text()))
	return r
}

// try sends r once, and reports whether another try could end better.
func (t *transport) try(r *http.Request, body io.ReadCloser) (resp *http.Response, mayPass bool, err error) {
	var connected atomic.Bool
	attempt := r.Clone(httptrace.WithClientTrace(r.Context(), &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }}))
	attempt.Body = body
	if resp, err = t.base.RoundTrip(attempt); err != nil {
		// HTTP/2 has no types for the errors of a lost connection, so nearly any error after a connection counts as one.
		return nil, !isLasting(err) && (connected.Load() || isNetworkFault(err)), err
	}
	if retry.WouldRunAgain(resp.Header.Values(ran.Header)) {
		// This comes before the body is read, since not even a body that breaks off is a reason to run the handler twice.
		return resp, false, nil
	}
	if err := readAhead(resp); err != nil {
		return nil, !isLasting(err), err
	}
	return resp, invitesRetry(resp), nil
}

// isLasting is for errors that look like those of a lost connection, and that no retry would mend.
func isLasting(err error) bool {
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		return lookup.IsNotFound
	}
	op, ok := errors.AsType[*net.OpError](err)
	isTLSAlert := ok && op.Op == "remote error"
	return isTLSAlert || errors.As(err, new(*net.AddrError)) ||
		errors.Is(err, gzip.ErrHeader) || errors.Is(err, gzip.ErrChecksum) || errors.As(err, new(flate.CorruptInputError))
}

// isNetworkFault is false for the caller's own mistakes, such as a wrong URL or an untrusted certificate.
func isNetworkFault(err error) bool {
	fault, ok := errors.AsType[net.Error](err)
	return ok && fault.Timeout() || errors.As(err, new(*net.OpError)) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

// readAhead reads as much of the body as a server would replay, and puts it back. After an error the body is closed.
func readAhead(resp *http.Response) error {
	mediaType, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
	if resp.Body == nil {
		resp.Body = http.NoBody // which an http.Client would put there for such a base
	}
	if resp.StatusCode == http.StatusSwitchingProtocols || mediaType == "text/event-stream" {
		return nil
	}
	start, err := io.ReadAll(io.LimitReader(resp.Body, dedup.MaxResult+1))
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

func invitesRetry(resp *http.Response) bool {
	if resp.Header.Get(replayedHeader) == "true" {
		return false
	}
	switch resp.StatusCode {
	case http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return true
	}
	return resp.StatusCode == http.StatusConflict && ProblemType(resp.Header.Get(refusalHeader)) == ProblemInFlight
}

// retryAfterOf returns no delay for a response that is nil, or does not say.
func retryAfterOf(resp *http.Response) time.Duration {
	if resp == nil {
		return 0
	}
	text := strings.TrimSpace(resp.Header.Get("Retry-After"))
	if at, err := http.ParseTime(text); err == nil {
		return time.Until(at)
	}
	seconds, _ := strconv.ParseUint(text, 10, 31) // 0 for what is no number, and the limit for one that is over it
	return time.Duration(seconds) * time.Second
}
