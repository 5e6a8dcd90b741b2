package dedupgrpc

import (
	"context"

	"google.golang.org/grpc"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/lease"
)

// An attempt is the work that one call offers to the Guard: to run the handler, and to say what is to be stored.
type attempt struct {
	interceptor *interceptor
	handler     grpc.UnaryHandler
	req         any
	stream      *handlerStream
	isShared    bool // other clients can get its replay

	began bool
	resp  any
	err   error
}

func (a *attempt) run(ctx context.Context) (stored []byte, err error) {
	if ctx.Err() != nil {
		return nil, lease.Unavailable(context.Cause(ctx))
	}
	a.began = true
	panicked := true // or called Goexit
	// Deferred, since an outer interceptor may turn a panic into a status that a client would retry.
	defer func() {
		if panicked || a.err != nil {
			a.reportFailure(ctx, panicked || ctx.Err() != nil)
		}
	}()
	a.resp, a.err = a.handler(ctx, a.req)
	a.err = a.interceptor.markFinal(a.err)
	stored, err = a.outcome()
	panicked = false
	return stored, err
}

// outcome returns what the handler has given, in the form for the Guard.
func (a *attempt) outcome() ([]byte, error) {
	md := a.stream.metadata()
	if a.isShared {
		md = md.withoutCookies()
	}
	switch {
	case a.err == nil:
		return encodeResponse(a.resp, md), nil
	case isFinal(a.err):
		return nil, finalWithMetadata{a.err, md}
	default:
		return nil, a.err
	}
}

// reportFailure tells the client whether it may try again, and the Guard whether to keep the key.
func (a *attempt) reportFailure(ctx context.Context, wasCutShort bool) {
	switch {
	case isFinal(a.err):
		a.stream.forbidRetry()
	case a.interceptor.isResumable():
		a.stream.allowResume()
	default:
		a.stream.forbidRetry()
		if wasCutShort {
			call.From(ctx).MarkInDoubt()
		}
	}
}
