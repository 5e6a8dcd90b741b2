package rpc

import (
	"bytes"
	"cmp"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
)

// A layout says where an encoded message has maps and extensions, which gogo/protobuf writes in any order.
// It is read from struct tags, since gogo's descriptors do not resolve the types of other files without its registry.
type layout struct {
	fields        map[protowire.Number]*layout
	compareKeys   func(a, b wireField) int // nil unless this is an entry of a map
	hasExtensions bool                     // and the message has a Marshal method, which writes them in the random order of a Go map
}

// The fields of a map's entry.
const (
	mapKeyField   protowire.Number = 1
	mapValueField protowire.Number = 2
)

func layoutOf(message any) *layout {
	l := &layout{}
	l.add(reflect.ValueOf(message))
	return l
}

// add notes the maps and extensions in v. It follows values and not types, because only a value tells what a oneof holds.
func (l *layout) add(v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		l.add(v.Elem())
	case reflect.Slice:
		if kind := v.Type().Elem().Kind(); kind == reflect.Pointer || kind == reflect.Struct {
			for i := range v.Len() {
				l.add(v.Index(i))
			}
		}
	case reflect.Map:
		for entries := v.MapRange(); entries.Next(); {
			l.field(mapValueField).add(entries.Value())
		}
	case reflect.Struct:
		for i := range v.NumField() {
			l.addField(v.Type(), v.Type().Field(i), v.Field(i))
		}
	default: // a scalar, or nil
	}
}

func (l *layout) addField(message reflect.Type, field reflect.StructField, v reflect.Value) {
	// A tag starts with the encoding and the number, as in `protobuf:"bytes,3,rep,name=counts"`.
	_, rest, _ := strings.Cut(field.Tag.Get("protobuf"), ",")
	digits, _, _ := strings.Cut(rest, ",")
	number, err := strconv.ParseInt(digits, 10, 32)
	switch {
	case field.Tag.Get("protobuf_oneof") != "":
		l.add(v) // a struct with one field, which belongs to this message
	case field.Name == "XXX_InternalExtensions":
		if !v.IsZero() && reflect.PointerTo(message).Implements(reflect.TypeFor[marshaler]()) {
			l.hasExtensions = true
		}
	case err == nil:
		inner := l.field(protowire.Number(number))
		if v.Kind() == reflect.Map {
			inner.compareKeys = keyOrder(field.Tag.Get("protobuf_key"), v.Type().Key().Kind())
		}
		inner.add(v)
	}
}

func (l *layout) field(number protowire.Number) *layout {
	if l.fields == nil {
		l.fields = map[protowire.Number]*layout{}
	}
	if l.fields[number] == nil {
		l.fields[number] = &layout{}
	}
	return l.fields[number]
}

// keyOrder returns the order of a map's keys. It is that of the protobuf module's deterministic encoding and of gogo's stable_marshaler,
// so sorting leaves their bytes as they are.
func keyOrder(tag string, kind reflect.Kind) func(a, b wireField) int {
	switch {
	case kind == reflect.String:
		return func(a, b wireField) int { return bytes.Compare(a.value, b.value) }
	case strings.HasPrefix(tag, "zigzag"):
		return compareBy(protowire.DecodeZigZag)
	case kind == reflect.Int32:
		return compareBy(func(n uint64) int32 { return int32(n) })
	case kind == reflect.Int64:
		return compareBy(func(n uint64) int64 { return int64(n) })
	default:
		return compareBy(func(n uint64) uint64 { return n })
	}
}

func compareBy[N cmp.Ordered](convert func(uint64) N) func(a, b wireField) int {
	return func(a, b wireField) int { return cmp.Compare(convert(integerIn(a)), convert(integerIn(b))) }
}

func integerIn(field wireField) (n uint64) {
	switch field.wireType {
	case protowire.Fixed32Type:
		short, _ := protowire.ConsumeFixed32(field.value)
		n = uint64(short)
	case protowire.Fixed64Type:
		n, _ = protowire.ConsumeFixed64(field.value)
	default:
		n, _ = protowire.ConsumeVarint(field.value)
	}
	return n
}

// sorted returns a copy of message with the entries of each map in the order of their keys, and extensions in that of their numbers.
func (l *layout) sorted(message []byte) []byte {
	message = bytes.Clone(message) // a Marshal method may return bytes that its message keeps
	l.sort(message)
	return message
}

// sort works in place, since it changes no size.
func (l *layout) sort(message []byte) {
	if l.fields == nil && !l.hasExtensions {
		return // a scalar, a time.Time or a customtype
	}
	fields := slices.Collect(fieldsOf(message))
	for _, field := range fields {
		if inner := l.fields[field.number]; inner != nil && field.wireType == protowire.BytesType {
			inner.sort(field.value)
		}
	}
	for len(fields) > 0 {
		count := l.sortRun(fields, message)
		for _, field := range fields[:count] {
			message = message[len(field.whole):]
		}
		fields = fields[count:]
	}
}

// sortRun sorts the entries of one map, or the extensions, with which message starts. fields are those of message.
// It returns how many of them it has dealt with.
func (l *layout) sortRun(fields []wireField, message []byte) int {
	inner := l.fields[fields[0].number] // nil for an extension or an unknown field
	count := 1
	for count < len(fields) && l.fields[fields[count].number] == inner {
		count++
	}
	run := fields[:count]
	switch {
	case inner == nil && l.hasExtensions:
		slices.SortStableFunc(run, func(a, b wireField) int { return cmp.Compare(a.number, b.number) })
	case inner != nil && inner.compareKeys != nil:
		slices.SortFunc(run, func(a, b wireField) int {
			return inner.compareKeys(findField(a.value, mapKeyField), findField(b.value, mapKeyField))
		})
	default:
		return count
	}
	var reordered []byte
	for _, field := range run {
		reordered = append(reordered, field.whole...)
	}
	copy(message, reordered)
	return count
}
