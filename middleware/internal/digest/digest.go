// Package digest tells whether two HTTP requests are the same. [Of] gives one hash for all spellings of a request:
// the order of a JSON object's members does not count, nor does the boundary of an upload. Anything that a handler
// could tell apart does count, and what is malformed counts byte for byte. The one exception is in connect.go.
//
// Every rule here is part of the stored format. A changed digest turns the retries of stored requests into mismatches.
//
// Any client can send a body, so none takes time out of proportion to its size, and JSON takes at most 20 times its size in memory.
// JSON is checked and encoded in one pass. Well-formed forms have quick parsers, in urlencoded.go and plainupload.go,
// which leave all else to the standard library and must agree with it.
package digest

import (
	"crypto/sha256"
	"encoding/binary"
	"net/http"
	"slices"
	"strings"
)

// A Rule says what counts in a request. Under the zero Rule, that is all of the query and the body.
type Rule struct {
	Scope   Scope
	Fields  []string // for NamedFields; sorted
	Headers []string // these count too, in any Scope; canonical

	// MaxBody limits the size of a compressed body once it is unpacked in search of Fields or maps.
	MaxBody int64

	// Version1 asks for the digest of format version 1. It differs only if [Digest.DiffersInVersion1] says so.
	Version1 bool
}

// A Scope is the part of the query and the body that counts.
type Scope int

// The scopes.
const (
	WholePayload Scope = iota
	NamedFields
	NoPayload
)

// A Digest stands for a request under one Rule.
type Digest struct {
	// Sum is empty if nothing counts.
	Sum []byte

	// DiffersInVersion1 means that a stored record of the same request may have another Sum. That is so for JSON
	// such as {"a":1,"A":2}, where format version 1 did not count the order of the two members. It is also so for
	// a binary message of Connect with a map, where that version did count the order.
	DiffersInVersion1 bool
}

// Of returns the digest of r, whose body the caller has read. Its error may be [ErrBodyTaken] or a *[FieldError].
func Of(r *http.Request, body []byte, rule Rule) (Digest, error) {
	if rule.Scope == NoPayload {
		return Digest{Sum: withHeaders(nil, r, rule.Headers)}, nil
	}
	p := newPayload(body, rule)
	defer p.release()
	err := p.parse(r)
	if err != nil {
		return Digest{}, err
	}

	var ofPayload []byte
	if rule.Scope == NamedFields {
		p.parseAsFramework(r)
		ofPayload, err = p.sumFields(rule.Fields)
	} else {
		if !rule.Version1 {
			p.sortMaps(r)
		}
		ofPayload, err = p.sumWhole()
	}
	if err != nil {
		return Digest{}, err
	}
	differs := p.hasSortedMaps || p.kind == bodyJSON && p.encoder.hasCaseVariants
	return Digest{Sum: withHeaders(ofPayload, r, rule.Headers), DiffersInVersion1: differs}, nil
}

// withHeaders returns digest itself if there are no names.
func withHeaders(digest []byte, r *http.Request, names []string) []byte {
	if len(names) == 0 {
		return digest
	}
	values := map[string][]string{}
	for _, name := range names {
		lines := r.Header[name]
		if name == "Host" { // net/http takes this one out of the headers
			lines = []string{strings.ToLower(r.Host)}
		}
		// A proxy may join the lines of a header with commas.
		for _, line := range lines {
			for value := range strings.SplitSeq(line, ",") {
				values[name] = append(values[name], strings.Trim(value, " \t"))
			}
		}
	}
	data := appendSized([]byte{'h'}, digest)
	return sum(appendValues(data, values))
}

// The functions below build what is hashed. Each piece has its size or its count before it, so that
// two different requests cannot run together into the same bytes.

// appendValues sorts the names. It keeps the order among the values of one name, which handlers see.
func appendValues(data []byte, values map[string][]string) []byte {
	names := make([]string, 0, len(values))
	size := 0
	for name, texts := range values {
		names = append(names, name)
		size += len(name) + 2*usualCountSize
		for _, text := range texts {
			size += len(text) + usualCountSize
		}
	}
	slices.Sort(names)
	data = appendCount(slices.Grow(data, size), len(values))
	for _, name := range names {
		texts := values[name]
		data = appendSized(data, name)
		data = appendCount(data, len(texts))
		for _, text := range texts {
			data = appendSized(data, text)
		}
	}
	return data
}

// usualCountSize is the most that appendCount adds for a count below two million.
const usualCountSize = 3

// appendTexts encodes each text as the canonical form of JSON encodes a string.
func appendTexts(data []byte, texts []string) []byte {
	for _, text := range texts {
		data = appendSized(append(data, 's'), text)
	}
	return data
}

func appendSized[T string | []byte](data []byte, text T) []byte {
	return append(appendCount(data, len(text)), text...)
}

func appendCount(data []byte, count int) []byte { return binary.AppendUvarint(data, uint64(count)) }

func sum(pieces ...[]byte) []byte {
	hash := sha256.New()
	for _, piece := range pieces {
		hash.Write(piece)
	}
	return hash.Sum(nil)
}
