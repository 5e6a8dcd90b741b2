package dedupgrpc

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
// It is part of the stored format: the protobuf module's deterministic encoding, or the message's own where that would lose a field.
func fingerprintOf(req any) ([]byte, error) {
	descriptor := descriptorOf(req)
	if descriptor == nil {
		return nil, fmt.Errorf("dedupgrpc: the request is a %T, and no protocol buffer", req)
	}
	_, isCurrent := req.(proto.Message)
	if isCurrent && !mayHoldGogo(descriptor) {
		return marshalAdapted(req)
	}
	layout := layoutOf(req)
	own, err := marshal(req)
	if err != nil {
		return nil, err
	}
	own = layout.sorted(own)
	if _, isMarshaler := req.(marshaler); isMarshaler || isCurrent {
		return own, nil // the protobuf module would run the same code
	}
	adapted, err := marshalAdapted(req)
	if err == nil && restores(adapted, reflect.TypeOf(req), layout, own) {
		return layout.sorted(adapted), nil
	}
	return own, nil
}

// restores reports whether the protobuf module, given adapted, builds a message whose own sorted encoding is want.
func restores(adapted []byte, messageType reflect.Type, layout *layout, want []byte) bool {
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
