// Package protomap looks for maps in an encoded protocol buffer, without its schema.
// It reads the wire format by itself, so that the users of deduphttp need not link the protobuf module.
package protomap

import "encoding/binary"

// maxDepth is how deep the protobuf module decodes by default.
const maxDepth = 10_000

// MayHold reports whether message may have a map with two or more entries, at any depth.
//
// On the wire, a map is a repeated message with a key as field 1 and a value as field 2. So this is also true for a list of messages
// that each have just these two fields set, and no two the same first one. It is false for what is no protocol buffer.
func MayHold(message []byte) bool { return mayHold(message, maxDepth) }

func mayHold(message []byte, depth int) bool {
	if depth == 0 {
		return true
	}
	if !isMessage(message) {
		return false // text, bytes or packed numbers
	}
	var previous field
	for len(message) > 0 {
		current, rest, _ := next(message)
		if current.wireType == sized {
			beginsList := current.number != previous.number
			if beginsList && beginsWithMap(message, current.number) {
				return true
			}
			if mayHold(current.value, depth-1) {
				return true
			}
		}
		previous = current
		message = rest
	}
	return false
}

// beginsWithMap looks at the fields of that number at the start of message. Encoders write the entries of a map one after another.
func beginsWithMap(message []byte, number uint64) bool {
	keys := map[string]bool{}
	for {
		entry, rest, ok := next(message)
		if !ok || entry.number != number {
			return len(keys) >= 2
		}
		key, isEntry := keyOf(entry.value)
		if !isEntry || keys[string(key)] {
			return false
		}
		keys[string(key)] = true
		message = rest
	}
}

// keyOf relies on an entry having both its key and its value, which Go writes even if they are zero.
func keyOf(entry []byte) (_ []byte, isEntry bool) {
	key, rest, hasKey := next(entry)
	value, rest, hasValue := next(rest)
	return key.value, hasKey && key.number == 1 && hasValue && value.number == 2 && len(rest) == 0
}

func isMessage(data []byte) bool {
	for len(data) > 0 {
		_, rest, ok := next(data)
		if !ok {
			return false
		}
		data = rest
	}
	return true
}

// The wire types.
const (
	varint = iota
	fixed64
	sized
	startGroup
	endGroup
	fixed32
)

type field struct {
	number, wireType uint64
	value            []byte
}

// next returns the first field of data, if that is well formed. It takes the start and the end of a group for fields without
// a value, so the fields between them count as those of the message.
func next(data []byte) (f field, rest []byte, ok bool) {
	tag, tagSize := binary.Uvarint(data)
	f = field{number: tag >> 3, wireType: tag & 7}
	if tagSize <= 0 || f.number == 0 {
		return field{}, nil, false
	}
	data = data[tagSize:]

	var size uint64
	switch f.wireType {
	case varint, sized:
		n, nSize := binary.Uvarint(data)
		if nSize <= 0 {
			return field{}, nil, false
		}
		size = uint64(nSize)
		if f.wireType == sized {
			size = n
			data = data[nSize:]
		}
	case fixed64:
		size = 8
	case fixed32:
		size = 4
	case startGroup, endGroup:
	default:
		return field{}, nil, false
	}
	if size > uint64(len(data)) {
		return field{}, nil, false
	}
	f.value = data[:size]
	return f, data[size:], true
}
