package codec

import (
	"reflect"
	"slices"
	"strings"
	"sync"
)

// An inputType is what the checks of an input need to know about a type. It lets them pass over
// the parts in which there can be nothing to find, which is all of most inputs.
type inputType struct {
	// fields are those of a struct that are exported, embedded or tagged `json:"-"`.
	fields []inputField
	// mayDiffer means that the type holds an interface, or a field that is tagged `json:"-"`.
	mayDiffer bool
	// mayHaveSetZero means that the type holds a pointer, an interface, a map or a marshaler other than a time's.
	mayHaveSetZero bool
	// alwaysComesBack means that each value which passes the checks of a result also passes those of an input, and needs no
	// zeros. Such a type is made of structs, lists, scalars and times. A property test holds it to that.
	alwaysComesBack bool
}

type inputField struct {
	index         int
	name          string
	isTaggedOut   bool
	isBookkeeping bool // of gogo/protobuf
}

var inputTypes sync.Map // reflect.Type → *inputType

func inputTypeOf(t reflect.Type) *inputType {
	if known, ok := inputTypes.Load(t); ok {
		return known.(*inputType)
	}
	described := &inputType{
		fields:         inputFields(t),
		mayDiffer:      hasPart(t, inputPartsOf, mayItselfDiffer),
		mayHaveSetZero: hasPart(t, inputPartsOf, mayItselfBeSetZero),
	}
	described.alwaysComesBack = jsonTypeOf(t).plain && !described.mayDiffer && !described.mayHaveSetZero &&
		!hasPart(t, inputPartsOf, mayOmitOnlyTheReplay)
	inputTypes.Store(t, described)
	return described
}

func inputFields(t reflect.Type) (fields []inputField) {
	if t.Kind() != reflect.Struct {
		return nil
	}
	for field := range t.Fields() {
		isTaggedOut := field.Tag.Get("json") == "-"
		if field.IsExported() || field.Anonymous || isTaggedOut {
			fields = append(fields, inputField{field.Index[0], field.Name, isTaggedOut, strings.HasPrefix(field.Name, "XXX_")})
		}
	}
	return fields
}

func inputPartsOf(t reflect.Type) (parts []reflect.Type) {
	if t.Kind() != reflect.Struct {
		return partsOf(t)
	}
	for _, field := range inputFields(t) {
		parts = append(parts, t.Field(field.index).Type)
	}
	return parts
}

func mayItselfDiffer(t reflect.Type) bool {
	return t.Kind() == reflect.Interface || slices.ContainsFunc(inputFields(t), func(f inputField) bool { return f.isTaggedOut })
}

// mayOmitOnlyTheReplay reports whether t has a field that JSON may write for a value, and leave out for its replay. That
// happens to a struct or an array under omitzero, if all that is set in it is an empty slice which omitempty leaves out.
func mayOmitOnlyTheReplay(t reflect.Type) bool {
	return slices.ContainsFunc(jsonTypeOf(t).ownFields, func(f jsonField) bool {
		kind := f.Type.Kind()
		return f.omitZero && f.Type != timeType && (kind == reflect.Struct || kind == reflect.Array)
	})
}

func mayItselfBeSetZero(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Pointer, reflect.Interface, reflect.Map:
		return true
	}
	return jsonTypeOf(t).ownMarshaler && t != timeType
}
