package digest

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"hash"
	"slices"
	"sync"
)

// A jsonEncoder makes the canonical form of a JSON text, which is the same for all of its spellings, and differs otherwise.
//
// To decode and encode again would not do. That drops repeated members, and turns
// all that is not UTF-8 into U+FFFD, so different requests would become the same.
//
// The canonical form has a mark for each value, and no separators:
//
//	t, f, n   true, false and null
//	s         a string: its size, and its text without escapes
//	r         a string that would lose something if it were unquoted: its size, and the token as it was sent
//	#         a number: its size, and what appendNumber gives
//	[ ]       around the elements of an array
//	{         an object: the hash of its sorted members
type jsonEncoder struct {
	data    []byte   // the output so far
	members []member // of all objects that are open, the outermost first
	objects []int    // for each open object, the index of its first member

	// jsonobject.go uses these for one object at a time.
	hash     hash.Hash
	gathered [512]byte
	order    []int
	shapes   [8]shape

	// jsoncase.go explains these.
	hasCaseVariants     bool
	ignoresCaseVariants bool     // as the digests of format version 1 do
	foldedNames         []uint64 // scratch space for mayHaveCaseVariants
}

// idleEncoders spares each request the allocation of several times its body's size, and the collector that work.
var idleEncoders = sync.Pool{New: func() any { return &jsonEncoder{hash: sha256.New()} }}

// An idle encoder keeps at most the room that an ordinary body of 1 MiB needs.
const (
	maxIdleData    = 4 << 20
	maxIdleMembers = 100_000
)

func newJSONEncoder(ignoresCaseVariants bool) *jsonEncoder {
	e := idleEncoders.Get().(*jsonEncoder)
	e.ignoresCaseVariants = ignoresCaseVariants
	e.hasCaseVariants = false
	for i := range e.shapes {
		e.shapes[i].order = e.shapes[i].order[:0] // what was noted under the other rule for case would be wrong
	}
	return e
}

// release ends the use of e, and of what it has returned.
func (e *jsonEncoder) release() {
	if cap(e.data) <= maxIdleData && cap(e.members) <= maxIdleMembers {
		idleEncoders.Put(e)
	}
}

// encode checks text and makes its canonical form, in one pass. That is nil if text is not valid, and lasts until the next call.
func (e *jsonEncoder) encode(text []byte) []byte {
	e.makeRoom(text)
	s := scanner{text: text}
	for {
		start := len(e.data)
		kind := s.next()
		switch kind {
		case tokenInvalid:
			return nil
		case tokenEnd:
			return e.data
		case tokenName:
			e.data = appendString(e.data, s.tokenText(), s.hasEscapes)
			e.members = append(e.members, member{name: start, value: len(e.data)})
		case tokenString:
			e.data = appendString(e.data, s.tokenText(), s.hasEscapes)
		case tokenNumber:
			e.data = appendNumber(append(e.data, '#', 0), s.tokenText())
			e.data = fillInSize(e.data, start+1)
		case tokenLiteral, tokenOpenArray, tokenCloseArray:
			e.data = append(e.data, text[s.start])
		case tokenOpenObject:
			e.objects = append(e.objects, len(e.members))
		case tokenCloseObject:
			e.closeObject()
		}
	}
}

// makeRoom allocates for all of text at once. Slices that grow by append would allocate five times their final size.
//
// It only counts punctuation, which is far quicker than a scan, and so also counts what stands in strings.
// Each byte buys only so much room: the most is 13 times the size of text, which [{},{},{}] does need.
func (e *jsonEncoder) makeRoom(text []byte) {
	count := func(mark byte) int { return bytes.Count(text, []byte{mark}) }
	leaves := count(',') + 1 // values with no others in them
	openings := count('{')
	members := min(count(':'), count('"')/2)

	// The most that an encoding adds to a short token is to turn 1 into "#\x031e0".
	// A long token adds less than an eighth, for its size and its exponent.
	const growthOfScalar, growthOfObject = 4, 1 + sha256.Size - len("{}")
	innermostObjects := min(openings, count('}'), leaves) // the hash of an outer object takes the place of those in it
	e.data = withRoom(e.data, len(text)+len(text)/8+leaves*growthOfScalar+innermostObjects*growthOfObject)
	e.members = withRoom(e.members, members)
	e.objects = withRoom(e.objects, min(openings, members+1, maxJSONDepth))
}

// withRoom returns an empty slice with at least that capacity, which is old if that is large enough.
func withRoom[T any](old []T, capacity int) []T {
	if cap(old) < capacity {
		return make([]T, 0, capacity)
	}
	return old[:0]
}

// fillInSize makes data[at:] what appendSized would have appended. One byte has been left there for the size, which is enough for most.
func fillInSize(data []byte, at int) []byte {
	size := len(data) - at - 1
	if size < 0x80 {
		data[at] = byte(size)
		return data
	}
	var encoded [binary.MaxVarintLen64]byte
	return slices.Replace(data, at, at+1, appendCount(encoded[:0], size)...)
}
