// Package protomap puts the maps of an encoded protocol buffer in order, without its schema. Go writes their entries in a new order each time.
// It reads the wire format by itself, so that the users of deduphttp need not link the protobuf module.
//
// Its rules are part of the stored format, since digests are made of its results.
package protomap

import (
	"bytes"
	"encoding/binary"
	"slices"
)

// maxDepth bounds the work, since a map is copied once for each map around it. It is how deep most decoders go by default.
const maxDepth = 100

// Sort orders the entries of each map in message by their encoded keys, in place. It reports whether there is a map of two or more entries.
//
// On the wire, a map is a repeated message with a key as field 1 and a value as field 2. So Sort also orders a list of messages
// that each have just these two fields set, and no two the same first one. It leaves alone what is no protocol buffer.
func Sort(message []byte) (hasMap bool) { return sortMessage(message, maxDepth) }

func sortMessage(message []byte, depth int) (hasMap bool) {
	if depth == 0 || !isMessage(message) {
		return false // text, bytes or packed numbers
	}
	// Encoders write the entries of a map one after another, so each run of one field may be a map.
	for len(message) > 0 {
		first, _, _ := next(message)
		rest := message
		count := 0
		for {
			f, after, ok := next(rest)
			if !ok || f.number != first.number {
				break
			}
			if f.wireType == sized {
				hasInner := sortMessage(f.value, depth-1)
				hasMap = hasMap || hasInner
			}
			rest = after
			count++
		}
		if count > 1 {
			isMap := sortRun(message[:len(message)-len(rest)])
			hasMap = hasMap || isMap
		}
		message = rest
	}
	return hasMap
}

// sortRun is given fields of one number, and sorts them if they can be the entries of a map.
func sortRun(run []byte) (isMap bool) {
	type entry struct{ key, encoded []byte }
	var entries []entry
	for rest := run; len(rest) > 0; {
		f, after, _ := next(rest)
		key, isEntry := keyOf(f.value)
		if f.wireType != sized || !isEntry {
			return false
		}
		entries = append(entries, entry{key, rest[:len(rest)-len(after)]})
		rest = after
	}
	slices.SortFunc(entries, func(a, b entry) int { return bytes.Compare(a.key, b.key) })
	sorted := make([]byte, 0, len(run))
	for i, e := range entries {
		if i > 0 && bytes.Equal(e.key, entries[i-1].key) {
			return false // The last of two equal keys wins, so their order counts.
		}
		sorted = append(sorted, e.encoded...)
	}
	copy(run, sorted)
	return true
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
