package codec

import (
	"encoding"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/dedup/dedup/internal/marshaler"
)

// This file says what encoding/json does with a type, as far as its documentation tells.

var (
	timeType            = reflect.TypeFor[time.Time]()
	jsonNumberType      = reflect.TypeFor[json.Number]()
	rawMessageType      = reflect.TypeFor[json.RawMessage]()
	jsonUnmarshalerType = reflect.TypeFor[json.Unmarshaler]()
	textUnmarshalerType = reflect.TypeFor[encoding.TextUnmarshaler]()
	zeroerType          = reflect.TypeFor[interface{ IsZero() bool }]()
)

// A jsonType is what the check of results needs to know about a type.
type jsonType struct {
	// plain means that every value comes back from JSON, if its strings are valid UTF-8.
	plain bool
	// marshaler is the method that JSON prefers, or nil.
	marshaler *marshaler.Method
	// ownMarshaler means that the type declares marshaler itself, and does not get it by embedding. Its author has then
	// decided what to keep.
	ownMarshaler bool
	// readsItself means that JSON calls an unmarshaler.
	readsItself bool
	// fields are those of a struct, with each embedded struct replaced by its own fields.
	fields []jsonField
	// ownFields are those of a struct as it declares them.
	ownFields []jsonField

	// These are worked out on first use, since they follow recursive types to the end.
	holdsStruct, holdsInterface, holdsLongNumber, mayHoldTime func() bool
	// elem describes what a pointer, a list or a map holds.
	elem func() *jsonType
	// unkept returns a struct type of which JSON keeps no field, if this type is one or contains them. Otherwise it returns nil.
	unkept func() reflect.Type
}

// comparedFields returns the fields to compare one by one. If the struct has a marshaler, which an embedded
// struct may have given it, embedded structs stay whole, so that each is compared by its own rules.
func (j *jsonType) comparedFields() []jsonField {
	if j.marshaler != nil {
		return j.ownFields
	}
	return j.fields
}

// A jsonField is a field that a reader of its struct would expect to see in the JSON.
type jsonField struct {
	reflect.StructField // Index and Name lead from the outermost struct

	owner      reflect.Type // the struct that declares it
	name       string
	named      bool // by its tag
	omitZero   bool
	optional   bool // JSON leaves it out for some values
	quoted     bool // by the option "string"
	unexported bool
	dropped    bool // JSON never writes it, since it is unexported or clashes with another
	irregular  bool // JSON may leave out a value that is set, or be unable to read one

	described func() *jsonType // the field's type
}

// in returns the field of v, which is zero if a nil embedded pointer is in the way.
func (f *jsonField) in(v reflect.Value) reflect.Value {
	if len(f.Index) == 1 {
		return v.Field(f.Index[0])
	}
	value, err := v.FieldByIndexErr(f.Index)
	if err != nil {
		return reflect.Zero(f.Type)
	}
	return value
}

var jsonTypes sync.Map // reflect.Type → *jsonType

func jsonTypeOf(t reflect.Type) *jsonType { return describeJSON(t, nil) }

// describeJSON describes t. enclosing has the types that are being described further up the stack, which ends the recursion.
func describeJSON(t reflect.Type, enclosing []reflect.Type) *jsonType {
	if known, ok := jsonTypes.Load(t); ok {
		return known.(*jsonType)
	}
	j := &jsonType{}
	// A pointer or an interface is judged by what it holds.
	if t.Kind() != reflect.Pointer && t.Kind() != reflect.Interface {
		j.marshaler = firstOn(t, marshaler.JSON, marshaler.Text)
		j.ownMarshaler = j.marshaler != nil && j.marshaler.IsOwn(t)
	}
	pointer := reflect.PointerTo(t)
	j.readsItself = pointer.Implements(jsonUnmarshalerType) || pointer.Implements(textUnmarshalerType)
	if t.Kind() == reflect.Struct {
		j.fields = jsonFields(t)
		j.ownFields = ownFields(t)
	}
	j.holdsStruct = holds(t, func(part reflect.Type) bool { return part.Kind() == reflect.Struct })
	j.holdsInterface = holds(t, func(part reflect.Type) bool { return part.Kind() == reflect.Interface })
	j.holdsLongNumber = holds(t, isLongNumber)
	j.mayHoldTime = holds(t, func(part reflect.Type) bool { return part == timeType || part.Kind() == reflect.Interface })
	j.elem = sync.OnceValue(func() *jsonType { return jsonTypeOf(t.Elem()) })
	j.unkept = sync.OnceValue(func() reflect.Type { return findUnkept(t) })
	j.plain = j.isPlain(t, append(enclosing, t))
	jsonTypes.Store(t, j)
	return j
}

func firstOn(t reflect.Type, methods ...*marshaler.Method) *marshaler.Method {
	for _, m := range methods {
		if m.IsOn(t) {
			return m
		}
	}
	return nil
}

func (j *jsonType) isPlain(t reflect.Type, enclosing []reflect.Type) bool {
	// A recursive type is not plain, since JSON encodes to any depth and decodes only to 10,000.
	plain := func(part reflect.Type) bool {
		return !slices.Contains(enclosing, part) && describeJSON(part, enclosing).plain
	}
	if j.marshaler != nil || j.readsItself {
		return t == timeType
	}
	switch t.Kind() {
	case reflect.Interface:
		return false
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return !isNamedPointer(t) && plain(t.Elem())
	case reflect.Map:
		return isPlainKey(t.Key()) && plain(t.Elem())
	case reflect.Struct:
		return !slices.ContainsFunc(j.fields, func(f jsonField) bool {
			return f.dropped || f.irregular || !plain(f.Type)
		})
	}
	return true
}

// isNamedPointer reports whether t is declared as in `type P *T`. JSON calls T's marshaler through such a pointer, but not its unmarshaler.
func isNamedPointer(t reflect.Type) bool { return t.Kind() == reflect.Pointer && t.Name() != "" }

// isPlainKey reports whether the keys of a map come back as they were. Times need not, since two that differ can have one text.
func isPlainKey(t reflect.Type) bool { return isScalar(t) && jsonTypeOf(t).plain }

// hasOwnIsZero reports whether an IsZero method of the user's can make JSON leave the field out.
func (f jsonField) hasOwnIsZero() bool {
	t := marshaler.Pointee(f.Type)
	return f.omitZero && t != timeType && reflect.PointerTo(t).Implements(zeroerType)
}

// isBehindUnexportedPointer reports whether a field is reached through an embedded pointer to an unexported type.
// JSON can encode such a field, but cannot set it when it decodes.
func isBehindUnexportedPointer(t reflect.Type, index []int) bool {
	for i := range index {
		if field := t.FieldByIndex(index[:i+1]); !field.IsExported() && field.Type.Kind() == reflect.Pointer {
			return true
		}
	}
	return false
}

// holds returns a function that reports whether t, or the type of a part of it, matches.
func holds(t reflect.Type, matches func(reflect.Type) bool) func() bool {
	return sync.OnceValue(func() bool { return hasPart(t, partsOf, matches) })
}

// hasPart reports whether t matches, or a type that parts leads to in any number of steps.
func hasPart(t reflect.Type, parts func(reflect.Type) []reflect.Type, matches func(reflect.Type) bool) bool {
	seen := map[reflect.Type]bool{}
	for queue := []reflect.Type{t}; len(queue) > 0; queue = queue[1:] {
		part := queue[0]
		if matches(part) {
			return true
		}
		if !seen[part] {
			seen[part] = true
			queue = append(queue, parts(part)...)
		}
	}
	return false
}

func partsOf(t reflect.Type) (parts []reflect.Type) {
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return []reflect.Type{t.Elem()}
	case reflect.Map:
		return []reflect.Type{t.Key(), t.Elem()}
	}
	for _, field := range jsonTypeOf(t).ownFields {
		if !field.unexported {
			parts = append(parts, field.Type)
		}
	}
	return parts
}

func findUnkept(t reflect.Type) reflect.Type {
	seen := map[reflect.Type]bool{}
	for !seen[t] && jsonTypeOf(t).marshaler == nil {
		seen[t] = true
		switch t.Kind() {
		case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
			t = t.Elem()
		case reflect.Struct:
			keepsField := slices.ContainsFunc(jsonTypeOf(t).fields, func(f jsonField) bool { return !f.dropped })
			if keepsField || !hasDataField(t) {
				return nil
			}
			return t
		default:
			return nil
		}
	}
	return nil
}

// hasDataField reports whether t is meant to hold data, unlike struct{} or an empty protocol buffer.
func hasDataField(t reflect.Type) bool {
	for field := range t.Fields() {
		if !isPadding(field) && !isProtobufInternal(t, field) {
			return true
		}
	}
	return false
}

// isLeftOut reports whether a field may stay out of the JSON, whatever it holds.
func isLeftOut(field reflect.StructField) bool {
	return field.Tag.Get("json") == "-" || (!field.IsExported() && isPadding(field)) || isLock(field)
}

func isPadding(field reflect.StructField) bool { return field.Name == "_" || field.Type.Size() == 0 }

// isLock reports whether a field is a mutex. That holds no data, although it is not zero while it is locked.
func isLock(field reflect.StructField) bool {
	t := marshaler.Pointee(field.Type)
	return (field.Anonymous || !field.IsExported()) && (t == reflect.TypeFor[sync.Mutex]() || t == reflect.TypeFor[sync.RWMutex]())
}

// isProtobufInternal finds the fields that protobuf's generators add to the message t. Other unexported
// fields of a message, such as its extensions or those of the opaque API, hold the user's data.
func isProtobufInternal(t reflect.Type, field reflect.StructField) bool {
	switch field.Name {
	case "state", "sizeCache", "unknownFields":
		return t.Field(0).Type.String() == "impl.MessageState"
	}
	return strings.HasPrefix(field.Name, "XXX_")
}

func isEmbeddedStruct(field reflect.StructField) bool {
	return field.Anonymous && marshaler.Pointee(field.Type).Kind() == reflect.Struct
}

func jsonFields(t reflect.Type) (fields []jsonField) {
	// Of the fields with one name, JSON writes the shallowest. That is the usual way to hide
	// or replace an embedded struct's field, so the deeper ones are not expected.
	all := flatten(t, nil, []reflect.Type{t})
	for _, f := range all {
		shadows := func(other jsonField) bool {
			return !other.dropped && other.name == f.name && len(other.Index) < len(f.Index)
		}
		if f.dropped || !slices.ContainsFunc(all, shadows) {
			fields = append(fields, f)
		}
	}
	// At one depth, it writes the field that a tag has named. If that leaves two, it writes neither.
	for i, f := range fields {
		fields[i].irregular = f.hasOwnIsZero() || isBehindUnexportedPointer(t, f.Index)
		for j, other := range fields {
			if i != j && !other.unexported && other.name == f.name && (other.named || !f.named) {
				fields[i].dropped = true
			}
		}
	}
	return fields
}

// flatten lists the fields of t, which is embedded at index within the enclosing structs.
func flatten(t reflect.Type, index []int, enclosing []reflect.Type) (fields []jsonField) {
	for _, f := range ownFields(t) {
		f.Index = slices.Concat(index, f.Index)
		switch embedded := marshaler.Pointee(f.Type); {
		case f.named || !isEmbeddedStruct(f.StructField):
			fields = append(fields, f)
		case slices.Contains(enclosing, embedded):
			f.name = ""
			f.dropped = true
			fields = append(fields, f)
		default:
			for _, inner := range flatten(embedded, f.Index, append(enclosing, embedded)) {
				inner.Name = f.Name + "." + inner.Name
				inner.optional = inner.optional || f.Type.Kind() == reflect.Pointer
				fields = append(fields, inner)
			}
		}
	}
	return fields
}

func ownFields(t reflect.Type) (fields []jsonField) {
	for field := range t.Fields() {
		// An embedded struct of an unexported type may have exported fields.
		unexported := !field.IsExported() && !isEmbeddedStruct(field)
		if isLeftOut(field) || (unexported && isProtobufInternal(t, field)) {
			continue
		}
		f := jsonField{StructField: field, owner: t, name: field.Name, unexported: unexported, dropped: unexported}
		f.described = sync.OnceValue(func() *jsonType { return jsonTypeOf(field.Type) })
		tag := strings.Split(field.Tag.Get("json"), ",")
		if isJSONName(tag[0]) {
			f.name = tag[0]
			f.named = true
		}
		f.omitZero = slices.Contains(tag[1:], "omitzero")
		f.optional = f.omitZero || slices.Contains(tag[1:], "omitempty")
		f.quoted = slices.Contains(tag[1:], "string") && isScalar(marshaler.Pointee(field.Type))
		fields = append(fields, f)
	}
	return fields
}

func isScalar(t reflect.Type) bool {
	zero := reflect.Zero(t)
	return zero.CanInt() || zero.CanUint() || zero.CanFloat() || t.Kind() == reflect.Bool || t.Kind() == reflect.String
}

// isJSONName reports whether JSON takes name from a tag, or falls back on the field's own.
func isJSONName(name string) bool {
	return name != "" && !strings.ContainsFunc(name, func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("!#$%&()*+-./:;<=>?@[]^_{|}~ ", r)
	})
}
