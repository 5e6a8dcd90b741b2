// Package dedupgrpc runs a unary gRPC method once for each idempotency key, and
// gives each retry the first response. [UnaryClientInterceptor] is the client's side.
//
// It cannot make a handler's effect happen exactly once. If the process dies after the effect, a retry runs
// the handler again. So does a retry after the handler's error, which a client may make
// in spite of being told not to, or because the error never reached it.
package dedupgrpc

import (
	"context"

	"google.golang.org/grpc"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/rpc"
)

var framework = &rpc.Framework{Adapter: "dedupgrpc", KeyPlace: `the metadata "idempotency-key"`, Errors: statusErrors{}}

// A Caller says who made a call, such as the id that an earlier interceptor has
// authenticated. That goes into every key, so nobody can block or replay another's
// call. If it is empty, the call fails with Unauthenticated.
type Caller func(context.Context) string

// Everyone is the [Caller] for methods on which all clients share one scope. Any
// client can then block or replay another's call, but gets none of its cookies.
func Everyone(context.Context) string { return rpc.Everyone }

// UnaryServerInterceptor runs the handler once for each caller, method and key. The
// key is in the metadata "idempotency-key", and has at most 255 characters. A retry
// gets the first response with the handler's metadata, and the header "idempotent-replayed: true".
//
// An error from the handler passes through and frees the key, with trailers that tell clients not to
// send the call again. If it is [dedup.Final] or has one of the [FinalCodes], every call gets its status,
// which is FailedPrecondition for an error without one. If the handler panics, or fails after the Guard
// has cancelled it, the key stays taken, and a retry gets Unknown with the reason UNKNOWN_OUTCOME.
// Put recovery and timeouts before this interceptor. After it, they turn a panic into an error, which frees the key.
//
// Neither a client that hangs up nor any deadline, not even an outer interceptor's, cancels the handler,
// since the retry is to find the result. [dedup.Fence] and [dedup.StepKey] work on the handler's context.
//
// Health checks, and methods whose idempotency_level is NO_SIDE_EFFECTS, pass
// through. It panics on a wrong argument.
func UnaryServerInterceptor(g *dedup.Guard, caller Caller, opts ...Option) grpc.UnaryServerInterceptor {
	i := &interceptor{}
	for _, opt := range opts {
		opt(i)
	}
	i.server = rpc.NewServer(framework, g, caller, i.options)
	return i.intercept
}

type interceptor struct {
	options []rpc.Option
	keyFrom func(context.Context, any) string
	server  *rpc.Server
}

func (i *interceptor) intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	c := &serverCall{keyFrom: i.keyFrom, ctx: ctx, req: req, info: info, handler: handler}
	onTheWire, _ := grpc.Method(ctx)
	err := i.server.Serve(ctx, rpc.Request{Method: info.FullMethod, WireMethod: onTheWire, Service: info.Server, Message: req}, c)
	return c.resp, err
}
