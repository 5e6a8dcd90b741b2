package dedupconnect

import (
	"context"

	"connectrpc.com/connect"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/rpc"
)

var framework = &rpc.Framework{Adapter: "dedupconnect", KeyPlace: `the header "Idempotency-Key"`, Errors: connectErrors{}}

// A Caller says who made a call, such as the id that middleware or an earlier interceptor has
// authenticated. That goes into every key, so nobody can block or replay another's
// call. If it is empty, the call fails with Unauthenticated.
type Caller func(context.Context) string

// Everyone is the [Caller] for procedures on which all clients share one scope. Any
// client can then block or replay another's call, but gets none of its cookies.
func Everyone(context.Context) string { return rpc.Everyone }

// NewInterceptor runs the handler once for each caller, procedure and key. The key is in the header "Idempotency-Key",
// and has at most 255 characters. A retry gets the first response with the handler's headers and trailers, and "Idempotent-Replayed: true".
//
// An error from the handler passes through and frees the key, with metadata that tells clients not to
// send the call again. If it is [dedup.Final] or has one of the [FinalCodes], every call gets its code, message and details.
// The code is FailedPrecondition for one that is no [connect.Error]. If the handler panics, or fails after the Guard
// has cancelled it, the key stays taken, and a retry gets Unknown with the reason UNKNOWN_OUTCOME.
// Put [connect.WithRecover] before this interceptor. After it, a panic becomes an error, which frees the key.
//
// Neither a client that hangs up nor any deadline, not even an outer interceptor's, cancels the handler,
// since the retry is to find the result. [dedup.Fence] and [dedup.StepKey] work on the handler's context.
//
// To answer early while the handler goes on, use [net/http.TimeoutHandler]. An interceptor that returns before its next has
// returned is unsafe on either side of this one. Before it, it races with this one for the call's headers, which
// can crash the process. After it, its error frees the key while the handler still runs.
//
// Streams, health checks, and procedures whose idempotency level is [connect.IdempotencyNoSideEffects] pass through.
// On a client it does nothing. It panics on a wrong argument.
func NewInterceptor(g *dedup.Guard, caller Caller, opts ...Option) connect.Interceptor {
	i := &interceptor{}
	for _, opt := range opts {
		opt(i)
	}
	i.server = rpc.NewServer(framework, g, caller, i.options)
	return connect.UnaryInterceptorFunc(i.wrap)
}

type interceptor struct {
	options []rpc.Option
	keyFrom func(context.Context, connect.AnyRequest) string
	server  *rpc.Server
}

func (i *interceptor) wrap(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		spec := req.Spec()
		if spec.IsClient {
			return next(ctx, req)
		}
		c := &serverCall{keyFrom: i.keyFrom, ctx: ctx, req: req, next: next, speaksConnect: req.Peer().Protocol == connect.ProtocolConnect}
		err := i.server.Serve(ctx, rpc.Request{
			Method:           spec.Procedure,
			WireMethod:       spec.Procedure,
			Message:          req.Any(),
			HasNoSideEffects: spec.IdempotencyLevel == connect.IdempotencyNoSideEffects,
		}, c)
		return c.resp, c.withMeta(err)
	}
}

// Peek is [dedup.Peek] for a call that went through [NewInterceptor], such as a payment whose
// status a client asks for. T is the type of the response's message, such as *pb.Receipt. It takes what the [Caller]
// said of that call, its procedure, and its idempotency key. A final error comes as a [connect.Error].
// A call that was cut short is done, with an error that is both [dedup.ErrUnknownOutcome] and [dedup.ErrNoResult].
//
// Take caller from what you have authenticated, since whoever names another's gets their response. Hosts are not compared.
func Peek[T any](ctx context.Context, g *dedup.Guard, caller, procedure, idempotencyKey string) (dedup.Progress[T], error) {
	return rpc.Peek[T](ctx, framework, g, caller, procedure, idempotencyKey)
}
