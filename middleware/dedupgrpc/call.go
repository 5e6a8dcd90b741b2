package dedupgrpc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/dedup/dedup/middleware/internal/rpc"
)

// A serverCall implements [rpc.Call]. It ignores the errors of setting metadata, which mean that the headers were sent, or that the client has gone.
type serverCall struct {
	keyFrom func(context.Context, any) string
	ctx     context.Context // ends when the client has gone
	req     any
	info    *grpc.UnaryServerInfo
	handler grpc.UnaryHandler

	stream handlerStream
	resp   any
}

func (c *serverCall) Keys() []string {
	if c.keyFrom != nil {
		return []string{c.keyFrom(c.ctx, c.req)}
	}
	return metadata.ValueFromIncomingContext(c.ctx, rpc.KeyName)
}

func (c *serverCall) Authority() string {
	values := metadata.ValueFromIncomingContext(c.ctx, ":authority")
	if len(values) == 0 {
		return ""
	}
	return values[0]
}

func (c *serverCall) Pass() (err error) {
	c.resp, err = c.handler(c.ctx, c.req)
	return err
}

func (c *serverCall) Run(ctx context.Context) (_ any, err error) {
	// There is no stream if a user's test has made the call, and no server.
	if stream := grpc.ServerTransportStreamFromContext(c.ctx); stream != nil {
		c.stream = handlerStream{ServerTransportStream: stream, client: c.ctx}
		ctx = grpc.NewContextWithServerTransportStream(ctx, &c.stream)
	}
	c.resp, err = c.handler(ctx, c.req)
	return c.resp, err
}

func (c *serverCall) Noted() rpc.Noted { return c.stream.metadata() }

func (c *serverCall) Advise(advice rpc.Fields) { _ = grpc.SetTrailer(c.ctx, advice) }

func (c *serverCall) Replay(stored rpc.Response) error {
	expected := rpc.ResponseTypeOf(c.info.Server, c.info.FullMethod)
	resp, err := stored.Message(expected)
	if errors.Is(err, protoregistry.NotFound) && expected == nil && speaksProtobuf(c.ctx) {
		resp = &encodedMessage{stored.Wrapped.GetValue()}
		err = nil
	}
	if err != nil {
		return err
	}
	c.resp = resp
	c.replayMetadata(stored.Metadata)
	return nil
}

// ReplayFailure also marks the trailer. By that a client tells a replayed status from that of a connection
// which was lost after the header.
func (c *serverCall) ReplayFailure(stored rpc.Metadata) {
	c.replayMetadata(stored)
	_ = grpc.SetTrailer(c.ctx, metadata.Pairs(rpc.ReplayedName, "true"))
}

func (c *serverCall) replayMetadata(stored rpc.Metadata) {
	_ = grpc.SetHeader(c.ctx, metadata.Join(stored.Header, metadata.Pairs(rpc.ReplayedName, "true")))
	_ = grpc.SetTrailer(c.ctx, stored.Trailer)
}

// speaksProtobuf reports false for a call whose messages are in JSON, say.
func speaksProtobuf(ctx context.Context) bool {
	return !slices.ContainsFunc(metadata.ValueFromIncomingContext(ctx, "content-type"), func(contentType string) bool {
		return contentType != "application/grpc" && contentType != "application/grpc+proto"
	})
}

// An encodedMessage stands in for a response whose Go type cannot be found, as with a ServiceDesc
// that is written by hand. gRPC's codec and gogo's both send what its Marshal method returns.
type encodedMessage struct{ data []byte }

func (m *encodedMessage) Marshal() ([]byte, error) { return m.data, nil }
func (m *encodedMessage) Reset()                   { m.data = nil }
func (m *encodedMessage) String() string           { return fmt.Sprintf("a message of %d bytes", len(m.data)) }
func (*encodedMessage) ProtoMessage()              {}
