package rpc

import (
	"iter"

	"google.golang.org/protobuf/encoding/protowire"
)

// A wireField is one field of an encoded message. Its slices share the message's memory.
type wireField struct {
	number   protowire.Number
	wireType protowire.Type
	whole    []byte
	value    []byte // without the tag, and without the size if it has one
}

// fieldsOf yields the fields of an encoded message. It ends early if message is malformed.
func fieldsOf(message []byte) iter.Seq[wireField] {
	return func(yield func(wireField) bool) {
		for rest := message; len(rest) > 0; {
			number, wireType, size := protowire.ConsumeField(rest)
			if size < 0 {
				return
			}
			_, _, tagSize := protowire.ConsumeTag(rest)
			value := rest[tagSize:size]
			if wireType == protowire.BytesType {
				value, _ = protowire.ConsumeBytes(value)
			}
			if !yield(wireField{number, wireType, rest[:size], value}) {
				return
			}
			rest = rest[size:]
		}
	}
}

// findField returns the zero wireField if message has none with that number.
func findField(message []byte, number protowire.Number) wireField {
	for field := range fieldsOf(message) {
		if field.number == number {
			return field
		}
	}
	return wireField{}
}

func appendBytesField(message []byte, number protowire.Number, value []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(message, number, protowire.BytesType), value)
}
