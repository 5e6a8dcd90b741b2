package dedupgrpc

import (
	"context"
	"crypto/rand"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/dedup/dedup/middleware/internal/retry"
	"github.com/dedup/dedup/middleware/internal/rpc"
)

// UnaryClientInterceptor is only for servers that honour the metadata "idempotency-key" on every method with an effect, such as
// one with [UnaryServerInterceptor]. On any other, its retries repeat effects. A caller that retries by itself must set the key,
// or each of its tries gets a new one.
//
// It gives each call a random key, unless that has one. It makes the call again, with the same key, after Unavailable, which is also
// the code of a lost connection, and after the Aborted of a call that is still in flight. It obeys a RetryInfo and the trailer
// "grpc-retry-pushback-ms". It never retries a replay, nor a failure of which the server says that its handler ran, unless the
// method is [Resumable].
//
// Each target has a budget of retries, so that an outage does not multiply its load. When the budget is spent, or the time of
// [RetryFor] or of the context would be over before the next try, it returns the last one's error. The call may then have taken effect.
//
// Health checks, and methods whose idempotency_level is NO_SIDE_EFFECTS, pass through.
func UnaryClientInterceptor(opts ...ClientOption) grpc.UnaryClientInterceptor {
	c := &client{retryFor: retry.DefaultLimit}
	for _, opt := range opts {
		opt(c)
	}
	c.policy = retry.NewPolicy(c.retryFor)
	return c.intercept
}

// A ClientOption configures [UnaryClientInterceptor].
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

func (c *client) intercept(
	ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	if !rpc.MayHaveEffects(method) {
		return invoke(ctx, method, req, reply, conn, opts...)
	}
	outgoing, _ := metadata.FromOutgoingContext(ctx)
	if !rpc.HasKey(outgoing.Get(rpc.KeyName)) {
		ctx = metadata.AppendToOutgoingContext(ctx, rpc.KeyName, rand.Text())
	}
	var target string
	if conn != nil { // a user's test may call the interceptor without a connection
		target = conn.Target()
	}
	call := c.policy.Start(target)
	for {
		var header, trailer metadata.MD
		err := invoke(ctx, method, req, reply, conn, append(slices.Clip(opts), grpc.Header(&header), grpc.Trailer(&trailer))...)
		outcome, delay := outcomeOfTry(status.Convert(err), header, trailer)
		isDue, ctxErr := call.AwaitRetry(ctx, outcome, delay)
		if ctxErr != nil {
			return status.FromContextError(ctxErr).Err()
		}
		if !isDue {
			return err
		}
	}
}

// outcomeOfTry says whether a try is worth repeating, and which delay the server has asked for.
func outcomeOfTry(s *status.Status, header, trailer metadata.MD) (outcome retry.Outcome, delay time.Duration) {
	outcome, delay = rpc.OutcomeOf(s.Proto(), trailer)
	// Each answer of a server has a content-type in its header or trailer. If both are empty, grpc-go has made the status itself.
	isFromServer := len(header) > 0 || len(trailer) > 0
	switch {
	case outcome != retry.Unavailable || isFromServer:
		return outcome, delay
	case strings.Contains(s.Message(), "tls: failed to verify certificate"):
		// No retry would mend that, and grpc-go keeps only the text of the error.
		return retry.Final, 0
	}
	return retry.Disconnected, delay
}
