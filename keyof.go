package dedup

import (
	"cmp"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dedup/dedup/internal/marshaler"
)

// KeyOf builds a key from prefix and those fields of the struct v that are
// tagged `dedup:"name"`. The key depends on the tags and the values, and not on
// the order of the fields, their Go names or the width of their types.
//
// Tags are found through nested and embedded structs, pointers to them, and the
// interface fields of a struct that has tags. Two fields with one name are an
// error, even behind a nil pointer; a tag on a struct field gives the names
// inside it a scope of their own. An interface anywhere else, as in an untagged
// []any, is not looked into: tag the field that holds it.
// `dedup:"-"` leaves a field out.
//
// A tagged field may be a string, number, bool, [time.Time] (its instant counts,
// not its zone), [encoding.TextMarshaler] or struct with tags, or a pointer,
// interface, slice, array or map of those. A nil pointer differs from a zero
// value; a nil slice or map equals an empty one. A value's type is no part of the
// key, so an interface must not hold a type that is only a name for another, as USD
// and EUR are for int64: convert it, and put what the name says in a field of its own.
// A struct with tags may be in an interface, and so may a struct, list or map with a
// MarshalText. Their tags or text must then tell the types apart.
//
// A MarshalText method must show all that tells two values apart. One that is
// promoted from an embedded field cannot, if the struct has other fields, as in
// struct{*big.Int; Currency string}. Such a struct needs `dedup:"-"` on the other
// fields if they do not count, or else a tag on each field or a method of its own.
// An unexported field may go untagged while it is empty or a copy of the text.
//
// Anything else is an [ErrInvalid], as is a value with no tagged field, a key
// over [MaxKey], nesting deeper than 32 levels, or a MarshalText that panics.
func KeyOf(prefix string, v any) (string, error) {
	e := keyEncoder{budget: MaxKey}
	fields, err := e.fields(reflect.ValueOf(v), 0)
	if err != nil {
		return "", invalid("KeyOf %T: %v", v, err)
	}
	if len(fields) == 0 {
		return "", invalid("KeyOf %T: no field is tagged `dedup:\"name\"`, or all are behind nil pointers", v)
	}
	key := fields.join(Key(prefix))
	if err := checkKey("key", key); err != nil {
		return "", err
	}
	return key, nil
}

const maxKeyDepth = 32

var errKeyTooLong = fmt.Errorf("the key would have more than %d bytes", MaxKey)

// A keyEncoder spells values as a letter for their type and their canonical
// text. That spelling is part of the stored format.
type keyEncoder struct {
	budget int        // keeps the work on a huge value in proportion to MaxKey
	spare  keyEntries // room that a finished struct has left for the next, as for the items of a list
}

func (e *keyEncoder) spend(bytes, depth int) error {
	if depth > maxKeyDepth {
		return fmt.Errorf("it is cyclic, or nested deeper than %d levels", maxKeyDepth)
	}
	e.budget -= bytes
	if e.budget < 0 {
		return errKeyTooLong
	}
	return nil
}

// absent stands for a field behind a nil pointer, whose name is taken all the same.
const absent = ""

// fields returns the encoded values of the tagged fields within v.
func (e *keyEncoder) fields(v reflect.Value, depth int) (keyEntries, error) {
	fields := slices.Grow(e.spare, 4)
	e.spare = nil // A struct within v must not take the same room.
	err := e.collect(&fields, v, true, depth)
	return slices.DeleteFunc(fields, func(field keyEntry) bool { return field.value == absent }), err
}

// collect adds the tagged fields within v, which has no tag itself. present is false behind a nil pointer.
func (e *keyEncoder) collect(fields *keyEntries, v reflect.Value, present bool, depth int) error {
	if v.Kind() == reflect.Interface {
		v = v.Elem()
	}
	if !v.IsValid() {
		return nil
	}
	described := keyTypeOf(v.Type())
	if !described.hasTagsAnywhere {
		return nil
	}
	// An unexported set of tagged values hides nothing while it is empty.
	if !v.CanInterface() && !described.hasTags && marshaler.IsEmpty(v) {
		return nil
	}
	if err := e.spend(1, depth); err != nil {
		return err
	}
	if v.Kind() == reflect.Pointer {
		if v.IsNil() {
			return e.collect(fields, reflect.Zero(v.Type().Elem()), false, depth+1)
		}
		return e.collect(fields, v.Elem(), present, depth+1)
	}
	if v.Kind() != reflect.Struct {
		// This is a list or a map of tagged structs. To pass over it would give different requests one key.
		return errors.New("its elements have tags; tag it `dedup:\"-\"` to leave it out, or give it a tag of its own to make it part of the key")
	}
	for i, field := range described.fields {
		if err := e.collectField(fields, field, v.Field(i), present, depth+1); err != nil {
			return fmt.Errorf("field %s: %w", field.goName, err)
		}
	}
	return nil
}

func (e *keyEncoder) collectField(fields *keyEntries, field keyField, v reflect.Value, present bool, depth int) (err error) {
	name := field.name
	value := absent
	switch {
	case !field.isTagged:
		return e.collect(fields, v, present, depth)
	case name == "-":
		return nil
	case name == "" || strings.Contains(name, ","):
		return errors.New("a tag is a name, with no options")
	case !v.CanInterface():
		return errors.New("it is tagged, but not exported or inside a field that is not")
	case fields.has(name):
		return fmt.Errorf("the name %q is used twice; rename one, or tag the struct fields that hold them", name)
	case present:
		value, err = e.encode(v, depth)
	}
	*fields = append(*fields, keyEntry{name, value})
	return err
}

func (e *keyEncoder) encode(v reflect.Value, depth int) (string, error) {
	if err := e.spend(1, depth); err != nil {
		return "", err
	}
	switch kind := v.Kind(); {
	case (kind == reflect.Pointer || kind == reflect.Interface) && v.IsNil():
		return "z", nil
	case kind == reflect.Pointer:
		return e.encode(v.Elem(), depth+1)
	case kind == reflect.Interface:
		return e.encodeDynamic(v.Elem(), depth+1)
	case kind == reflect.String:
		return e.text(v.String())
	case kind == reflect.Bool:
		return "b" + strconv.FormatBool(v.Bool()), nil
	case v.CanInt():
		return "n" + strconv.FormatInt(v.Int(), 10), nil
	case v.CanUint():
		return "n" + strconv.FormatUint(v.Uint(), 10), nil
	case v.CanFloat():
		return encodeFloat(v.Float(), v.Type().Bits())
	case kind == reflect.Struct && keyTypeOf(v.Type()).hasTags:
		fields, err := e.fields(v, depth)
		encoded := fields.join("m")
		e.spare = fields[:0]
		return encoded, err
	default:
		return e.encodeComposite(v, depth)
	}
}

// encodeDynamic encodes what an interface holds. There the next request may have
// another type with the same value, as EUR(100) after USD(100).
func (e *keyEncoder) encodeDynamic(v reflect.Value, depth int) (string, error) {
	encoded, err := e.encode(v, depth)
	if err != nil {
		return "", err
	}
	if t := unshownType(v.Type()); t != nil {
		return "", fmt.Errorf("the key would not show the type %s, which is in an interface; if the type does not count, "+
			"give the field that type or convert the value, which keeps the key as it is, or else say the type in a tagged field beside it", t)
	}
	return encoded, nil
}

// neutralTypes are named, and say no more of a value than its kind does.
var neutralTypes = []reflect.Type{
	reflect.TypeFor[time.Time](), reflect.TypeFor[time.Duration](), reflect.TypeFor[json.Number](), reflect.TypeFor[json.RawMessage](),
}

// unshownType returns the named type within t whose values are encoded like those of any type of its kind, or nil.
func unshownType(t reflect.Type) reflect.Type {
	switch kind := t.Kind(); {
	case kind == reflect.Interface || slices.Contains(neutralTypes, t) || describesItself(t):
		return nil
	case t.PkgPath() != "":
		return t
	case kind == reflect.Map:
		return cmp.Or(unshownType(t.Key()), unshownType(t.Elem()))
	case kind == reflect.Pointer || kind == reflect.Slice || kind == reflect.Array:
		return unshownType(t.Elem())
	default:
		return nil
	}
}

// describesItself reports whether t is encoded by tags or a MarshalText that can tell it from other types.
func describesItself(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Struct:
		isTime := t.ConvertibleTo(reflect.TypeFor[time.Time]()) || reflect.PointerTo(t).Implements(reflect.TypeFor[instant]())
		// A struct such as struct{*big.Int} is only another name for what it embeds.
		isRenaming := t.NumField() == 1 && !marshaler.Text.IsOwn(t)
		return keyTypeOf(t).hasTags || (!isTime && !isRenaming)
	case reflect.Slice, reflect.Array, reflect.Map:
		return marshaler.Text.IsOwn(t)
	default:
		return false
	}
}

// An instant is a time, or a struct that embeds one.
type instant interface{ UTC() time.Time }

func (e *keyEncoder) encodeComposite(v reflect.Value, depth int) (string, error) {
	if v.Kind() == reflect.Struct && v.CanConvert(reflect.TypeFor[time.Time]()) {
		v = v.Convert(reflect.TypeFor[time.Time]())
	}
	pointer := reflect.New(v.Type()) // has the methods of both receivers
	pointer.Elem().Set(v)
	switch value := pointer.Interface().(type) {
	case *time.Time:
		return "t" + value.UTC().Format(time.RFC3339Nano), nil
	case instant: // whose MarshalText would show the zone, and no other field
		if v.Kind() != reflect.Struct || v.NumField() != 1 || !v.Field(0).CanInterface() {
			return "", fmt.Errorf("the type %s embeds a time beside other fields, and needs tags of its own", v.Type())
		}
		return e.encode(v.Field(0), depth+1)
	case encoding.TextMarshaler:
		return e.encodeMarshaler(v, value)
	}
	switch v.Kind() {
	case reflect.Slice, reflect.Array:
		return e.encodeList(pointer.Elem(), depth)
	case reflect.Map:
		return e.encodeMap(v, depth)
	default:
		return "", fmt.Errorf("the type %s has no tagged field and no MarshalText method", v.Type())
	}
}

// encodeMarshaler encodes v by its method, which self has.
func (e *keyEncoder) encodeMarshaler(v reflect.Value, self encoding.TextMarshaler) (_ string, err error) {
	refuse := func(field reflect.StructField) error {
		if isSkipped(field) || field.Name == "_" || field.Type.Size() == 0 {
			return nil
		}
		return fmt.Errorf("the type %s gets MarshalText from an embedded field, which leaves out the field %s; "+
			"tag that field `dedup:\"-\"` if it does not count, which keeps the key as it is, "+
			"or else tag each field or give the type a method of its own", v.Type(), field.Name)
	}
	// An exported field is refused whatever it holds now, so that the first test finds the mistake.
	err = marshaler.Text.CheckBypassed(v, func(field reflect.StructField, _ reflect.Value) error {
		if !field.IsExported() {
			return nil
		}
		return refuse(field)
	})
	if err != nil {
		return "", err
	}
	// The usual cause is a method that is promoted from a nil pointer.
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("%s.MarshalText panicked: %v", v.Type(), p)
		}
	}()
	text, err := self.MarshalText()
	if err != nil {
		return "", err
	}
	// An unexported field may be a cache, or a currency. Only one that is empty or
	// repeats the text is known to add nothing.
	err = marshaler.Text.CheckBypassed(v, func(field reflect.StructField, value reflect.Value) error {
		if marshaler.IsEmpty(value) || (value.Kind() == reflect.String && value.String() == string(text)) {
			return nil
		}
		return refuse(field)
	})
	if err != nil {
		return "", err
	}
	return e.text(string(text))
}

func (e *keyEncoder) encodeList(v reflect.Value, depth int) (string, error) {
	if v.Len() > e.budget {
		return "", errKeyTooLong
	}
	if v.Type().Elem().Kind() == reflect.Uint8 {
		return e.text(string(v.Bytes()))
	}
	items := make([]string, v.Len())
	for i := range items {
		var err error
		items[i], err = e.encode(v.Index(i), depth+1)
		if err != nil {
			return "", err
		}
	}
	return joinParts("l", items), nil
}

func (e *keyEncoder) encodeMap(v reflect.Value, depth int) (string, error) {
	var entries keyEntries
	taken := map[string]bool{}
	for key, item := range v.Seq2() {
		name, err := e.encode(key, depth+1)
		if err != nil {
			return "", err
		}
		if taken[name] {
			return "", errors.New("two of the map's keys have the same value")
		}
		taken[name] = true
		value, err := e.encode(item, depth+1)
		if err != nil {
			return "", err
		}
		entries = append(entries, keyEntry{name, value})
	}
	return entries.join("m"), nil
}

func (e *keyEncoder) text(s string) (string, error) {
	if err := e.spend(len(s), 0); err != nil {
		return "", err
	}
	return "s" + s, nil
}

func encodeFloat(f float64, bits int) (string, error) {
	switch {
	case math.IsNaN(f):
		return "", errors.New("NaN equals nothing, so it cannot be part of a key")
	case f == 0: // and -0
		return "n0", nil
	}
	return "n" + strconv.FormatFloat(f, 'f', -1, bits), nil
}

// A keyEntry is a tagged field or an entry of a map, with its value encoded.
type keyEntry struct{ name, value string }

type keyEntries []keyEntry

func (entries keyEntries) has(name string) bool {
	return slices.ContainsFunc(entries, func(entry keyEntry) bool { return entry.name == name })
}

// join sorts the entries by name, and returns them after prefix.
func (entries keyEntries) join(prefix string) string {
	slices.SortFunc(entries, func(a, b keyEntry) int { return strings.Compare(a.name, b.name) })
	parts := make([]string, 0, 16) // A constant size lets it stay on the stack.
	for _, entry := range entries {
		parts = append(parts, entry.name, entry.value)
	}
	return joinParts(prefix, parts)
}
