package dedupconnect

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"

	"github.com/dedup/dedup/middleware/internal/retry"
	"github.com/dedup/dedup/middleware/internal/rpc"
)

// NewClientInterceptor is only for servers that honour the header "Idempotency-Key" on every procedure with an effect, such as
// one with [NewInterceptor]. On any other, its retries repeat effects. A caller that retries by itself must set the key,
// or each of its tries gets a new one.
//
// It gives each call a random key, unless that has one. It makes the call again, with the same key, after the Unavailable of a server
// or a proxy, after a lost connection whatever its code, and after the Aborted of a call that is still in flight.
// It obeys a RetryInfo and "grpc-retry-pushback-ms". It never retries a replay, nor a failure of which the server says
// that its handler ran, unless the procedure is [Resumable]. Nor does it retry after the Timeout of the [http.Client].
//
// The key that it makes does not stay in the caller's request, so to send that again is a new call. Later interceptors
// run once for each try, and get a [connect.AnyRequest] that has the key and is no *connect.Request[T].
//
// Each host has a budget of retries, so that an outage does not multiply its load. When the budget is spent, or the time of
// [RetryFor] or of the context would be over before the next try, it returns the last one's error. The call may then have taken effect.
//
// Streams, health checks, and procedures whose idempotency level is [connect.IdempotencyNoSideEffects] pass through.
// On a handler it does nothing.
func NewClientInterceptor(opts ...ClientOption) connect.Interceptor {
	c := &client{retryFor: retry.DefaultLimit}
	for _, opt := range opts {
		opt(c)
	}
	c.policy = retry.NewPolicy(c.retryFor)
	return connect.UnaryInterceptorFunc(c.wrap)
}

// A ClientOption configures [NewClientInterceptor].
type ClientOption func(*client)

// RetryFor sets for how long after the first try another may begin. The default is a minute.
func RetryFor(d time.Duration) ClientOption {
	framework.Require(d >= 0, "RetryFor is %v, and must not be negative", d)
	return func(c *client) { c.retryFor = d }
}

type client struct {
	retryFor time.Duration
	policy   *retry.Policy
}

func (c *client) wrap(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		spec := req.Spec()
		if !spec.IsClient || spec.IdempotencyLevel == connect.IdempotencyNoSideEffects || !rpc.MayHaveEffects(spec.Procedure) {
			return next(ctx, req)
		}
		return c.callWithRetries(ctx, req, next)
	}
}

func (c *client) callWithRetries(ctx context.Context, req connect.AnyRequest, next connect.UnaryFunc) (connect.AnyResponse, error) {
	keys := req.Header().Values(keyHeader)
	if !rpc.HasKey(keys) {
		keys = []string{rand.Text()}
	}
	call := c.policy.Start(req.Peer().Addr)
	for {
		try := &try{AnyRequest: req, header: req.Header().Clone()}
		try.header[keyHeader] = keys
		resp, err := next(try.traced(ctx), try)
		outcome, delay := try.outcomeOf(err)
		isDue, ctxErr := call.AwaitRetry(ctx, outcome, delay)
		switch {
		case errors.Is(ctxErr, context.DeadlineExceeded):
			return nil, connect.NewError(connect.CodeDeadlineExceeded, ctxErr)
		case ctxErr != nil:
			return nil, connect.NewError(connect.CodeCanceled, ctxErr)
		case !isDue:
			return resp, err
		}
	}
}

// A try is the caller's request with headers of its own. A key that stayed in the caller's headers would have the next call replayed.
// To delete it afterwards would not do, since net/http may still be reading the headers of a call that was cancelled.
type try struct {
	connect.AnyRequest
	header       http.Header
	wasConnected atomic.Bool
}

func (t *try) Header() http.Header { return t.header }

func (t *try) traced(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { t.wasConnected.Store(true) }})
}

// outcomeOf says whether the try is worth repeating, and which delay the server has asked for.
func (t *try) outcomeOf(err error) (outcome retry.Outcome, delay time.Duration) {
	own := connectErrorIn(err)
	switch {
	case own == nil:
		return retry.Final, 0
	case connect.IsWireError(own):
		s, _ := connectErrors{}.StatusIn(own)
		return rpc.OutcomeOf(s, fieldsOf(metaOf(own)))
	default:
		return t.outcomeOfLocal(own), 0
	}
}

// outcomeOfLocal is for an error that the client has made. Connect calls a lost connection Unavailable, Canceled, Unknown or Internal,
// by the protocol and the moment, so this goes by the cause.
func (t *try) outcomeOfLocal(err *connect.Error) retry.Outcome {
	isOfNetwork := errors.As(err, new(*net.OpError))
	switch {
	case err.Code() == connect.CodeDeadlineExceeded && !isOfNetwork:
		return retry.Final // the caller has set that limit
	case err.Code() != connect.CodeUnavailable:
		// The response broke off, or is one that the client cannot use. HTTP/2 has no types for the errors of a lost connection.
		return retry.OutcomeOfError(err, strings.Contains(err.Message(), "http2: "))
	case proxyStatus.MatchString(err.Message()):
		return retry.Unavailable
	default: // any error of the HTTP client, also one for a wrong URL or an untrusted certificate
		return retry.OutcomeOfError(err, t.wasConnected.Load())
	}
}

// proxyStatus matches the message for an HTTP status that came without an error of the protocol. Connect keeps only that text.
var proxyStatus = regexp.MustCompile(`^(HTTP status )?(429|502|503|504)\b`)
