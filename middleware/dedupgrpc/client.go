package dedupgrpc

import (
	"context"
	"crypto/rand"
	"slices"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/dedup/dedup/middleware/internal/ran"
	"github.com/dedup/dedup/middleware/internal/retry"
)

// UnaryClientInterceptor is only for servers that honour the metadata "idempotency-key" on every method with an effect, such as
// one with [UnaryServerInterceptor]. On any other, its retries repeat effects. A caller that retries by itself must set the key,
// or each of its tries gets a new one.
//
// It gives each call a random key, unless that has one. It makes the call again, with the same key, after Unavailable, which is also
// the code of a lost connection, and after the Aborted of a call that is still in flight. It obeys a RetryInfo, and never
// retries a status that is a replay. When the time of [RetryFor] or of the context would be over before the next try,
// it returns the last one's error. The call may then have taken effect.
//
// Health checks, and methods whose idempotency_level is NO_SIDE_EFFECTS, pass through.
func UnaryClientInterceptor(opts ...ClientOption) grpc.UnaryClientInterceptor {
	c := &client{retryFor: retry.DefaultLimit}
	for _, opt := range opts {
		opt(c)
	}
	return c.intercept
}

// A ClientOption configures [UnaryClientInterceptor].
type ClientOption func(*client)

// RetryFor sets for how long after the first try another may begin. The default is a minute.
func RetryFor(d time.Duration) ClientOption {
	require(d >= 0, "RetryFor is %v, and must not be negative", d)
	return func(c *client) { c.retryFor = d }
}

type client struct{ retryFor time.Duration }

func (c *client) intercept(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if !mayHaveEffects(method) {
		return invoke(ctx, method, req, reply, conn, opts...)
	}
	if sent, _ := metadata.FromOutgoingContext(ctx); strings.TrimSpace(strings.Join(sent.Get(keyMetadata), "")) == "" {
		ctx = metadata.AppendToOutgoingContext(ctx, keyMetadata, rand.Text())
	}
	for pace := retry.Start(c.retryFor); ; {
		// A replay's header would not do: it also comes before a connection that is then lost.
		var trailer metadata.MD
		err := invoke(ctx, method, req, reply, conn, append(slices.Clip(opts), grpc.Trailer(&trailer))...)
		delay, mayPass := invitesRetry(status.Convert(err), trailer)
		if !mayPass {
			return err
		}
		pause, hasTime := pace.Next(ctx, delay)
		if !hasTime {
			return err
		}
		if err := retry.Sleep(ctx, pause); err != nil {
			return status.FromContextError(err).Err()
		}
	}
}

// invitesRetry also returns the delay that the server has asked for.
func invitesRetry(s *status.Status, trailer metadata.MD) (delay time.Duration, invites bool) {
	if retry.WouldRunAgain(trailer.Get(ran.Trailer)) {
		return 0, false
	}
	invites = s.Code() == codes.Unavailable
	for _, detail := range s.Details() {
		switch detail := detail.(type) {
		case *errdetails.RetryInfo:
			delay = detail.GetRetryDelay().AsDuration()
		case *errdetails.ErrorInfo:
			invites = invites || s.Code() == codes.Aborted && detail.GetDomain() == refusalDomain && detail.GetReason() == reasonInFlight
		}
	}
	return delay, invites && len(trailer.Get(replayedMetadata)) == 0
}
