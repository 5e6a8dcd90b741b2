package rpc

import (
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/dedup/dedup/middleware/internal/ran"
)

// The names of the metadata by which clients and servers speak of a call.
const (
	KeyName      = "idempotency-key"
	ReplayedName = "idempotent-replayed"
	pushbackName = "grpc-retry-pushback-ms"
)

// Fields are headers or trailers as grpc-go has them. Names are in lower case, and the values of
// a name that ends in "-bin" are plain bytes, without the base64 of the wire.
type Fields = map[string][]string

// Metadata is what a handler has set beside its response or error.
type Metadata struct{ Header, Trailer Fields }

// Noted collects a handler's metadata while it runs.
type Noted struct {
	Metadata
	pushback []string // held back until it is known whether a retry is safe
}

// AddHeader notes a copy of header, without the reserved names.
func (n *Noted) AddHeader(header Fields) { n.Header = withCopyOf(n.Header, header) }

// AddTrailer notes a copy of trailer, without the reserved names.
func (n *Noted) AddTrailer(trailer Fields) { n.Trailer = withCopyOf(n.Trailer, trailer) }

// AddPushback notes the delay that the handler asks for in fields, if any.
func (n *Noted) AddPushback(fields Fields) {
	// A pushback that comes with dedup-ran is not the handler's own, but a copy of what another service said about its call.
	if len(fields[ran.Trailer]) == 0 {
		n.pushback = append(n.pushback, fields[pushbackName]...)
	}
}

// withCopyOf leaves noted as it is, since a goroutine of the handler's may add metadata while the earlier is being stored.
func withCopyOf(noted, added Fields) Fields {
	if len(added) == 0 {
		return noted
	}
	all := make(Fields, len(noted)+len(added))
	maps.Copy(all, noted)
	for name, values := range added {
		if !IsReserved(name) {
			all[name] = slices.Concat(all[name], values)
		}
	}
	return all
}

// IsReserved reports whether name is one by which the interceptor tells a client what became of its call. An adapter drops
// those from what its handler sets. A handler that copies another service's metadata would have them speak of the wrong call.
func IsReserved(name string) bool {
	return name == ran.Trailer || name == ReplayedName || name == pushbackName
}

// Metadata is stored as two more repeated fields of the Any or the Status that it came with. Each entry
// is a message with a name and a value. A release that stores no metadata skips them as unknown fields.
const (
	headerField  protowire.Number = 16
	trailerField protowire.Number = 17

	nameField  protowire.Number = 1
	valueField protowire.Number = 2
)

// withoutCookies also drops the names that a gateway turns into a cookie, such as "grpcgateway-set-cookie".
func (m Metadata) withoutCookies() Metadata {
	isCookie := func(name string, _ []string) bool { return strings.HasSuffix(strings.ToLower(name), "set-cookie") }
	m = Metadata{maps.Clone(m.Header), maps.Clone(m.Trailer)}
	maps.DeleteFunc(m.Header, isCookie)
	maps.DeleteFunc(m.Trailer, isCookie)
	return m
}

func (m Metadata) appendTo(message []byte) []byte {
	message = appendEntries(message, headerField, m.Header)
	return appendEntries(message, trailerField, m.Trailer)
}

func appendEntries(message []byte, number protowire.Number, md Fields) []byte {
	for _, name := range slices.Sorted(maps.Keys(md)) {
		for _, value := range md[name] {
			entry := appendBytesField(nil, nameField, []byte(name))
			entry = appendBytesField(entry, valueField, []byte(value))
			message = appendBytesField(message, number, entry)
		}
	}
	return message
}

// decodeMetadata finds the metadata among the unknown fields of a stored Any or Status.
func decodeMetadata(unknown []byte) Metadata {
	m := Metadata{Fields{}, Fields{}}
	for entry := range fieldsOf(unknown) {
		name := strings.ToLower(string(findField(entry.value, nameField).value))
		value := string(findField(entry.value, valueField).value)
		switch entry.number {
		case headerField:
			m.Header[name] = append(m.Header[name], value)
		case trailerField:
			m.Trailer[name] = append(m.Trailer[name], value)
		default: // a field that a later release has added
		}
	}
	return m
}
