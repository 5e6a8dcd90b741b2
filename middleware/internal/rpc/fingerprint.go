package rpc

import (
	"bytes"
	"fmt"
	"reflect"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// fingerprintOf encodes the request again, so the client's order of fields and of map entries does not count.
// It is part of the stored format.
//
// The fingerprint is the protobuf module's deterministic encoding. For some messages of gogo/protobuf, that encoding would
// lose a field. Those get their own encoding, with its maps sorted.
func fingerprintOf(req any) ([]byte, error) {
	descriptor := descriptorOf(req)
	if descriptor == nil {
		return nil, fmt.Errorf("dedup: the request is a %T, and no protocol buffer", req)
	}
	_, isAPIv2 := req.(proto.Message)
	if isAPIv2 && !mayHoldGogo(descriptor) {
		return marshalAdapted(req)
	}
	layout := layoutOf(req)
	own, err := marshal(req)
	if err != nil {
		return nil, err
	}
	own = layout.sorted(own)
	_, isMarshaler := req.(marshaler)
	if isMarshaler || isAPIv2 {
		return own, nil // the protobuf module would run the same code
	}
	adapted, err := marshalAdapted(req)
	if err == nil && isLossless(adapted, reflect.TypeOf(req), layout, own) {
		return layout.sorted(adapted), nil
	}
	return own, nil
}

// isLossless reports whether adapted, the protobuf module's encoding of a message, has all of its fields.
// It decodes adapted again, and compares that message's own sorted encoding with want.
func isLossless(adapted []byte, messageType reflect.Type, layout *layout, want []byte) bool {
	restored := newMessage(messageType)
	if err := unmarshalAdapted(adapted, restored); err != nil {
		return false
	}
	got, err := marshal(restored)
	return err == nil && bytes.Equal(layout.sorted(got), want)
}

var holdsGogo sync.Map // from the full name of a message to a bool

// mayHoldGogo reports whether a message has a field, at any depth, of a type that the protobuf module has not registered.
func mayHoldGogo(message protoreflect.MessageDescriptor) bool {
	if known, ok := holdsGogo.Load(message.FullName()); ok {
		return known.(bool)
	}
	holds := reachesUnregistered(message, map[protoreflect.FullName]bool{})
	holdsGogo.Store(message.FullName(), holds)
	return holds
}

func reachesUnregistered(message protoreflect.MessageDescriptor, seen map[protoreflect.FullName]bool) bool {
	seen[message.FullName()] = true
	for i := range message.Fields().Len() {
		inner := message.Fields().Get(i).Message()
		if inner == nil || seen[inner.FullName()] {
			continue
		}
		registered, _ := protoregistry.GlobalFiles.FindDescriptorByName(inner.FullName())
		if registered != inner || reachesUnregistered(inner, seen) {
			return true
		}
	}
	return false
}
