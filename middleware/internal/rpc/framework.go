package rpc

import (
	"context"
	"fmt"

	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"
)

// A Framework is grpc-go or Connect.
type Framework struct {
	Adapter  string // the package that users call, for its panics
	KeyPlace string // where a client puts its key, for the refusal of a call without one
	Errors   Errors
}

// Errors translates between a framework's errors and statuses.
type Errors interface {
	// StatusIn looks for the outermost error of the framework's in err, and returns a copy of its status.
	StatusIn(err error) (s *spb.Status, found bool)
	// MessageOf returns the message that a client gets for err, which is or wraps an error with the status s.
	MessageOf(err error, s *spb.Status) string
	// HasCode reports whether each branch of err, which may be joined, has a status with one of the codes.
	HasCode(err error, codes []code.Code) bool
	// New returns an error for which the framework sends s. Outer interceptors can unwrap it to cause, which may be nil.
	New(s *spb.Status, cause error) error
}

// Require panics unless ok. It is for the arguments of an adapter's functions.
func (f *Framework) Require(ok bool, format string, args ...any) {
	if !ok {
		panic(f.Adapter + ": " + fmt.Sprintf(format, args...))
	}
}

// A Request is what a [Server] needs to know of a call.
type Request struct {
	Method     string // as in "/shop.Orders/Place"
	WireMethod string // differs from Method only with gogo/protobuf, whose code has "PlaceOrder" for "place_order"
	Service    any    // the value whose Go methods are the handlers; nil if the framework does not tell
	Message    any

	// HasNoSideEffects means that the framework says so. A Server also looks at the method's descriptor.
	HasNoSideEffects bool
}

// A Call is one unary call in its framework. It keeps the response that Pass, Run or Replay has given, for its adapter to return.
type Call interface {
	// Keys returns the idempotency keys that the client has sent, as it has spelled them.
	Keys() []string
	// Authority returns the host that the client has asked for, or "".
	Authority() string

	// Pass calls the handler as if there were no interceptor.
	Pass() error
	// Run calls the handler under ctx, and returns the message of its response.
	Run(ctx context.Context) (message any, err error)
	// Noted returns what the handler has set beside its response or error. It is also called after a panic in Run.
	Noted() Noted

	// Replay makes the stored response that of this call, with its metadata.
	Replay(stored Response) error
	// ReplayFailure sets the metadata for the replay of a final error.
	ReplayFailure(stored Metadata)
	// Advise adds to a failure's metadata whether and when the client may try again. That must reach the client
	// even if an outer interceptor replaces the error.
	Advise(advice Fields)
}
