package dedupconnect

import (
	"context"
	"log/slog"
	"time"

	"connectrpc.com/connect"

	"github.com/dedup/dedup/middleware/internal/rpc"
)

// An Option configures [NewInterceptor].
type Option func(*interceptor)

func shared(opt rpc.Option) Option {
	return func(i *interceptor) { i.options = append(i.options, opt) }
}

// Methods protects only these procedures, and lets all others through. A name has the form
// "/shop.v1.Orders/Place", as in the generated constant OrdersPlaceProcedure.
//
// It panics on a name that it can tell is wrong. It knows the services whose generated code is in the program.
// For any other, give the interceptor only to the handlers that need it.
func Methods(procedures ...string) Option { return shared(framework.Methods(procedures)) }

// KeyFrom takes the key from elsewhere than the header "Idempotency-Key", such as
// a field of the message. key returns "" if there is none.
func KeyFrom(key func(ctx context.Context, req connect.AnyRequest) string) Option {
	framework.Require(key != nil, "the function of KeyFrom is nil")
	return func(i *interceptor) {
		i.keyFrom = key
		i.options = append(i.options, rpc.OwnKeys)
	}
}

// AnyHost is for a service with several names, whose clients may send a retry to another of them.
// Without it, a key that was used with one host is refused with another.
func AnyHost() Option { return shared(rpc.AnyHost) }

// OptionalKey lets a call without a key through, unchecked.
func OptionalKey() Option { return shared(rpc.OptionalKey) }

// Resumable lets the handler use dedup.Step, so that a client's retry goes on where an error, a
// panic or a crash has left off.
//
// Once the handler has called Step or dedup.StepKey, or has crashed, the key stays tied to that
// request, and others are refused. It does not go with [OptionalKey].
func Resumable() Option { return shared(rpc.Resumable) }

// FinalCodes takes a [connect.Error] from the handler that has one of these codes as dedup.Final: it is
// stored, and retries get it without running anything. Any other error is not affected.
func FinalCodes(final ...connect.Code) Option { return shared(rpc.FinalCodes(framework, final)) }

// Wait makes a duplicate wait up to d for the first response, before it fails with
// Aborted. If the first call fails meanwhile, one duplicate runs in its place.
func Wait(d time.Duration) Option { return shared(framework.Wait(d)) }

// RetryAfter sets the delay that comes with Aborted, as a RetryInfo and as
// "grpc-retry-pushback-ms", which gRPC's retry policy obeys. The default is 1 s.
func RetryAfter(d time.Duration) Option { return shared(framework.RetryAfter(d)) }

// Retention sets how long a response is kept. The default is the Guard's
// retention, which is 24 h unless set.
func Retention(d time.Duration) Option { return shared(framework.Retention(d)) }

// Logger sets where refusals go, each with its procedure and stored key. An Unavailable or an Internal
// has the level Error and its cause, and any other has Debug. The default is [slog.Default].
func Logger(logger *slog.Logger) Option { return shared(framework.Logger(logger)) }
