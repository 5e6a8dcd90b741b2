package dedupgrpc

import (
	"context"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/rpc"
)

// Peek is [dedup.Peek] for a call that went through [UnaryServerInterceptor], such as a payment whose
// status a client asks for. T is the type of the response, such as *pb.Receipt. It takes what the [Caller]
// said of that call, its full method, and its idempotency key. A final error comes with its status.
// A call that was cut short is done, with an error that is both [dedup.ErrUnknownOutcome] and [dedup.ErrNoResult].
//
// Take caller from what you have authenticated, since whoever names another's gets their response. Hosts are not compared.
func Peek[T any](ctx context.Context, g *dedup.Guard, caller, fullMethod, idempotencyKey string) (dedup.Progress[T], error) {
	return rpc.Peek[T](ctx, framework, g, caller, fullMethod, idempotencyKey)
}
