package dedup

import (
	"reflect"
	"strings"
	"sync"
)

// A keyType is what [KeyOf] needs to know about the tags in a type. It is cached, since reading a tag is slow.
type keyType struct {
	// hasTags means that a value can hold a tagged field, other than in a map's keys. It decides whether
	// a struct is encoded by its tags or by its MarshalText, and so is part of the stored format.
	hasTags bool
	// hasTagsAnywhere also counts a map's keys, and so finds all that an untagged field must not hide.
	hasTagsAnywhere bool
	fields          []keyField // all those of a struct
}

type keyField struct {
	goName   string
	name     string // in its tag
	isTagged bool
}

var keyTypes sync.Map // reflect.Type → *keyType

func keyTypeOf(t reflect.Type) *keyType {
	if known, ok := keyTypes.Load(t); ok {
		return known.(*keyType)
	}
	described := &keyType{
		hasTags:         findTags(t, inValues, map[reflect.Type]bool{}),
		hasTagsAnywhere: findTags(t, inValuesOrMapKeys, map[reflect.Type]bool{}),
	}
	if t.Kind() == reflect.Struct {
		for field := range t.Fields() {
			name, isTagged := field.Tag.Lookup("dedup")
			described.fields = append(described.fields, keyField{field.Name, strings.TrimSpace(name), isTagged})
		}
	}
	keyTypes.Store(t, described)
	return described
}

func isSkipped(field reflect.StructField) bool {
	return strings.TrimSpace(field.Tag.Get("dedup")) == "-"
}

// A tagScope says where findTags looks.
type tagScope int

const (
	inValues tagScope = iota
	inValuesOrMapKeys
)

func findTags(t reflect.Type, scope tagScope, seen map[reflect.Type]bool) bool {
	if seen[t] {
		return false
	}
	seen[t] = true
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return findTags(t.Elem(), scope, seen)
	case reflect.Map:
		return findTags(t.Elem(), scope, seen) || (scope == inValuesOrMapKeys && findTags(t.Key(), scope, seen))
	case reflect.Struct:
		for field := range t.Fields() {
			if _, tagged := field.Tag.Lookup("dedup"); !isSkipped(field) && (tagged || findTags(field.Type, scope, seen)) {
				return true
			}
		}
	}
	return false
}
