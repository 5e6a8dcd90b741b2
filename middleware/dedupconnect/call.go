package dedupconnect

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/rpc"
)

// A serverCall implements [rpc.Call].
type serverCall struct {
	keyFrom func(context.Context, connect.AnyRequest) string
	ctx     context.Context // ends when the client has gone
	req     connect.AnyRequest
	next    connect.UnaryFunc

	// speaksConnect means that an error's Meta goes out as headers. In gRPC and gRPC-Web it goes out as trailers.
	speaksConnect bool

	resp            connect.AnyResponse
	noted           rpc.Noted
	hasReservedMeta bool       // the handler's error has metadata that must not reach the client
	replayedMeta    rpc.Fields // for the replay of a final error
}

func (c *serverCall) Keys() []string {
	if c.keyFrom != nil {
		return []string{c.keyFrom(c.ctx, c.req)}
	}
	return c.req.Header().Values(keyHeader)
}

// Authority reads a header that Connect puts back, after net/http has taken it out.
func (c *serverCall) Authority() string { return c.req.Header().Get("Host") }

func (c *serverCall) Pass() (err error) {
	c.resp, err = c.next(c.ctx, c.req)
	return err
}

// Run notes metadata in the order in which Connect sends it: first that of the CallInfo, and then that of the response or error.
func (c *serverCall) Run(ctx context.Context) (message any, err error) {
	c.resp, err = c.runNotingCallInfo(ctx)
	if err != nil {
		c.noteMeta(err)
		return nil, err
	}
	if c.resp == nil { // only an inner interceptor can return neither
		return nil, nil
	}
	c.note(fieldsOf(c.resp.Header()), fieldsOf(c.resp.Trailer()))
	dropReserved(c.resp.Header())
	dropReserved(c.resp.Trailer())
	return c.resp.Any(), nil
}

// runNotingCallInfo leaves out what outer interceptors have put into the CallInfo. They add that to a retry by themselves.
func (c *serverCall) runNotingCallInfo(ctx context.Context) (connect.AnyResponse, error) {
	header, trailer := c.callInfo()
	outerHeader, outerTrailer := header.Clone(), trailer.Clone()
	defer func() { // also after a panic, for which an outer interceptor may answer
		c.note(fieldsOf(addedTo(outerHeader, header)), fieldsOf(addedTo(outerTrailer, trailer)))
		dropReserved(header)
		dropReserved(trailer)
	}()
	return c.next(ctx, c.req)
}

func (c *serverCall) noteMeta(err error) {
	meta := sentMetaOf(err)
	c.hasReservedMeta = hasReserved(meta)
	if c.speaksConnect {
		c.note(fieldsOf(meta), nil)
	} else {
		c.note(nil, fieldsOf(meta))
	}
}

func (c *serverCall) note(header, trailer rpc.Fields) {
	c.noted.AddHeader(header)
	c.noted.AddTrailer(trailer)
	c.noted.AddPushback(header)
	c.noted.AddPushback(trailer)
}

func (c *serverCall) Noted() rpc.Noted { return c.noted }

// callInfo returns the metadata that goes out whatever the interceptors return. It goes nowhere if a user's test has made the call, and no server.
func (c *serverCall) callInfo() (header, trailer http.Header) {
	info, ok := connect.CallInfoForHandlerContext(c.ctx)
	if !ok {
		return http.Header{}, http.Header{}
	}
	return info.ResponseHeader(), info.ResponseTrailer()
}

// Advise uses headers in the Connect protocol, where an HTTP client such as deduphttp.Transport looks for Dedup-Ran.
func (c *serverCall) Advise(advice rpc.Fields) {
	header, trailer := c.callInfo()
	if c.speaksConnect {
		addFields(header, advice)
	} else {
		addFields(trailer, advice)
	}
}

// ReplayFailure has the error's Meta carry the part of stored that it can, so that outer interceptors find it there as in the first call.
func (c *serverCall) ReplayFailure(stored rpc.Metadata) {
	header, trailer := c.callInfo()
	header.Set(replayedHeader, "true")
	if c.speaksConnect {
		c.replayedMeta = stored.Header
		addFields(trailer, stored.Trailer)
		return
	}
	addFields(header, stored.Header)
	c.replayedMeta = stored.Trailer
	// By this a client tells a replayed status from that of a connection which was lost after the header.
	trailer.Set(replayedHeader, "true")
}

// withMeta gives the error for the client its right Meta. It changes no error of the handler's, which calls may share.
func (c *serverCall) withMeta(err error) error {
	if c.hasReservedMeta {
		s, _ := connectErrors{}.StatusIn(err)
		return connectErrors{}.New(s, err)
	}
	if replayed, ok := errors.AsType[*connect.Error](err); ok && c.replayedMeta != nil {
		addFields(replayed.Meta(), c.replayedMeta)
	}
	return err
}

func (c *serverCall) Replay(stored rpc.Response) error {
	message, err := stored.Message(nil)
	if method, ok := c.req.Spec().Schema.(protoreflect.MethodDescriptor); ok && errors.Is(err, protoregistry.NotFound) {
		message, err = dynamicMessageOf(stored, method.Output())
	}
	if err != nil {
		return err
	}
	c.resp = replayedResponse{connect.NewResponse(&struct{}{}), message}
	addFields(c.resp.Header(), stored.Metadata.Header)
	addFields(c.resp.Trailer(), stored.Metadata.Trailer)
	c.resp.Header().Set(replayedHeader, "true")
	return nil
}

// dynamicMessageOf is for a service that has a schema and no generated code.
func dynamicMessageOf(stored rpc.Response, output protoreflect.MessageDescriptor) (proto.Message, error) {
	message := dynamicpb.NewMessage(output)
	if err := stored.Wrapped.UnmarshalTo(message); err != nil {
		return nil, fmt.Errorf("%w: %w", dedup.ErrNoResult, err)
	}
	return message, nil
}

// A replayedResponse embeds a response because only Connect can implement the interface. An interceptor
// cannot make a *connect.Response[T], since it does not know T when it is compiled.
type replayedResponse struct {
	connect.AnyResponse
	message any
}

func (r replayedResponse) Any() any { return r.message }
