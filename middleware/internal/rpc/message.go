package rpc

import (
	"fmt"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// Messages from gogo/protobuf are known here only by their methods, so that nobody else has to link it.
// The protobuf module can adapt many of them, but it panics on a customtype, and takes a time.Time for an empty message.
type (
	// These two are generated on request.
	marshaler   interface{ Marshal() ([]byte, error) }
	unmarshaler interface{ Unmarshal([]byte) error }

	// A gogoMessage has the methods that are always generated.
	gogoMessage interface {
		XXX_Size() int
		XXX_Marshal(buffer []byte, deterministic bool) ([]byte, error)
		XXX_Unmarshal([]byte) error
	}
)

// messageOf returns v as a message of the protobuf module. It accepts the same two kinds of message as gRPC's own codec.
func messageOf(v any) (proto.Message, bool) {
	if legacy, ok := v.(protoadapt.MessageV1); ok {
		return protoadapt.MessageV2Of(legacy), true
	}
	message, ok := v.(proto.Message)
	return message, ok
}

// descriptorOf returns nil if v is no message. v may be a nil pointer.
func descriptorOf(v any) protoreflect.MessageDescriptor {
	message, ok := messageOf(v)
	if !ok {
		return nil
	}
	return message.ProtoReflect().Descriptor()
}

// marshal encodes a message with the code that was generated for it. Only the protobuf module's code is sure to be deterministic.
func marshal(v any) (data []byte, err error) {
	defer panicToError(&err)
	switch message := v.(type) {
	case proto.Message:
		return marshalAdapted(v)
	case marshaler:
		return message.Marshal()
	case gogoMessage:
		// XXX_Marshal relies on the sizes that XXX_Size caches. Asked to be deterministic, it refuses a marshaler in a field.
		return message.XXX_Marshal(make([]byte, 0, message.XXX_Size()), false)
	default:
		return marshalAdapted(v)
	}
}

func unmarshal(data []byte, into any) (err error) {
	defer panicToError(&err)
	switch message := into.(type) {
	case proto.Message:
		return unmarshalAdapted(data, into)
	case unmarshaler:
		return message.Unmarshal(data)
	case gogoMessage:
		return message.XXX_Unmarshal(data)
	default:
		return unmarshalAdapted(data, into)
	}
}

// marshalAdapted encodes a message with the protobuf module, as gRPC's own codec does.
func marshalAdapted(v any) (data []byte, err error) {
	defer panicToError(&err)
	message, ok := messageOf(v)
	if !ok {
		return nil, fmt.Errorf("dedup: a %T is no protocol buffer", v)
	}
	return proto.MarshalOptions{Deterministic: true}.Marshal(message)
}

func unmarshalAdapted(data []byte, into any) (err error) {
	defer panicToError(&err)
	message, _ := messageOf(into)
	return proto.Unmarshal(data, message)
}

func panicToError(err *error) {
	if p := recover(); p != nil {
		*err = fmt.Errorf("dedup: the code for a message panicked: %v", p)
	}
}
