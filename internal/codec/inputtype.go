package codec

import (
	"reflect"
	"slices"
	"strings"
	"sync"
)

// An inputType is what the walks in inputvalue.go need to know about a type. It lets them pass over
// the parts in which there can be nothing to find, which is all of most inputs.
type inputType struct {
	// fields are those of a struct that are exported, embedded or tagged `json:"-"`.
	fields []inputField
	// mayDiffer means that the type holds an interface, or a field that is tagged `json:"-"`.
	mayDiffer bool
	// mayHaveSetZero means that the type holds a pointer, an interface, a map or a marshaler other than a time's.
	mayHaveSetZero bool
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

func mayItselfBeSetZero(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Pointer, reflect.Interface, reflect.Map:
		return true
	}
	return jsonTypeOf(t).ownMarshaler && t != timeType
}
