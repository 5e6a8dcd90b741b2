package rpc

import (
	"context"
	"fmt"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/middleware/internal/outcome"
	"github.com/dedup/dedup/middleware/internal/ran"
)

// An attempt is the work that one call offers to the Guard: to run the handler, and to say what is to be stored.
type attempt struct {
	server   *Server
	method   string
	call     Call
	isShared bool // the caller is Everyone, so other clients can get the replay

	began bool // the handler was called
	resp  any
	err   error
}

// run is the Guard's work. The Guard stores a response or a final error, and frees the key after any other error or
// a panic, unless the call has been marked by MarkUnknown.
func (a *attempt) run(ctx context.Context) (stored []byte, err error) {
	// A handler that began now would leave its outcome unknown for nothing.
	if ctx.Err() != nil {
		return nil, fmt.Errorf("%w: %w", dedup.ErrUnavailable, context.Cause(ctx))
	}
	a.began = true
	a.server.observe(ctx, a.method, dedup.Event{Outcome: dedup.OutcomeOK})
	panicked := true // or called runtime.Goexit
	// This is deferred, since an outer interceptor may turn a panic into a status that a client would retry.
	defer func() {
		if panicked || a.err != nil {
			wasCutShort := panicked || ctx.Err() != nil
			a.reportFailure(ctx, a.verdict(wasCutShort))
		}
	}()
	a.resp, a.err = a.call.Run(ctx)
	a.err = a.server.markFinal(a.err)
	stored, err = a.result()
	panicked = false
	return stored, err
}

// result returns what the handler has given, in the form for the Guard.
func (a *attempt) result() ([]byte, error) {
	md := a.call.Noted().Metadata
	if a.isShared {
		md = md.withoutCookies()
	}
	switch {
	case a.err == nil:
		return encodeResponse(a.resp, md), nil
	case isFinalError(a.err):
		return nil, finalWithMetadata{a.err, md}
	default:
		return nil, a.err
	}
}

// verdict decides what becomes of the key after an error or a panic. A response is always kept.
// The comment of package outcome has the table, beside that for HTTP.
func (a *attempt) verdict(wasCutShort bool) outcome.Verdict {
	switch {
	case isFinalError(a.err):
		return outcome.Keep
	case wasCutShort && !a.server.isResumable():
		return outcome.Unknown
	default:
		return outcome.Free
	}
}

// reportFailure passes the verdict to the Guard, and tells the client whether it may try again.
func (a *attempt) reportFailure(ctx context.Context, verdict outcome.Verdict) {
	if verdict == outcome.Unknown {
		call.WorkOf(ctx).Call.MarkUnknown()
	}
	// Even if the key is free, the handler may have had its effect. Only steps make another try safe.
	if verdict == outcome.Free && a.server.isResumable() {
		a.call.Advise(Fields{ran.Trailer: {ran.Resumable}, pushbackName: a.call.Noted().pushback})
	} else {
		// The first is for our clients, and the second for gRPC's own retry policy.
		a.call.Advise(Fields{ran.Trailer: {ran.Once}, pushbackName: {"-1"}})
	}
}
