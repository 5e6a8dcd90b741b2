package rpc

import (
	"fmt"
	"reflect"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/dedup/dedup"
)

// A stored response is this version byte and an Any, which also has its metadata.
const responseVersion = 1

var errBadResponse = fmt.Errorf("dedup: the stored result is not a response of format version %d", responseVersion)

// encodeResponse returns nil for a response that cannot be encoded. The key is then kept without one.
func encodeResponse(resp any, md Metadata) []byte {
	descriptor := descriptorOf(resp)
	if descriptor == nil {
		return nil
	}
	wrapped := &anypb.Any{TypeUrl: "type.googleapis.com/" + string(descriptor.FullName())}
	v := reflect.ValueOf(resp)
	isNil := v.Kind() == reflect.Pointer && v.IsNil()
	if !isNil { // gRPC sends a nil message as an empty one
		var err error
		wrapped.Value, err = marshal(resp)
		if err != nil {
			return nil
		}
	}
	data, _ := proto.MarshalOptions{}.MarshalAppend([]byte{responseVersion}, wrapped) // an Any always encodes
	return md.appendTo(data)
}

// A Response is one that was stored.
type Response struct {
	Wrapped  *anypb.Any
	Metadata Metadata
}

func decodeResponse(data []byte) (Response, error) {
	if len(data) == 0 {
		return Response{}, dedup.ErrNoResult
	}
	if data[0] != responseVersion {
		return Response{}, errBadResponse
	}
	wrapped := &anypb.Any{}
	if err := proto.Unmarshal(data[1:], wrapped); err != nil {
		return Response{}, errBadResponse
	}
	return Response{wrapped, decodeMetadata(wrapped.ProtoReflect().GetUnknown())}, nil
}

// Message decodes the response as the expected type if it is one, and else as the type that is registered
// for its name. The types of gogo/protobuf are not registered. expected may be nil.
func (r Response) Message(expected reflect.Type) (resp any, err error) {
	resp = newMessage(expected)
	if descriptor := descriptorOf(resp); descriptor != nil && descriptor.FullName() == r.Wrapped.MessageName() {
		err = unmarshal(r.Wrapped.GetValue(), resp)
	} else {
		var registered proto.Message
		registered, err = r.Wrapped.UnmarshalNew()
		resp = protoadapt.MessageV1Of(registered)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", dedup.ErrNoResult, err)
	}
	return resp, nil
}

// newMessage returns nil unless t is a pointer.
func newMessage(t reflect.Type) any {
	if t == nil || t.Kind() != reflect.Pointer {
		return nil
	}
	return reflect.New(t.Elem()).Interface()
}
