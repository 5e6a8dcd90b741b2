package protomap

import (
	"encoding/binary"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
	"pgregory.net/rapid"
)

// inField returns the encoding of a field with a size.
func inField(number byte, content string) string {
	return string(binary.AppendUvarint([]byte{number<<3 | sized}, uint64(len(content)))) + content
}

func TestWhatCountsAsAMap(t *testing.T) {
	tea, milk := inField(1, "tea")+"\x10\x01", inField(1, "milk")+"\x10\x00"
	aMap := inField(3, tea) + inField(3, milk)
	for name, c := range map[string]struct {
		message string
		want    bool
	}{
		"a map":                     {aMap, true},
		"among all kinds of field":  {"\x08\x96\x01" + "\x11abcdefgh" + aMap + "\x25abcd", true},
		"in a message in a list":    {inField(1, "") + inField(1, inField(2, aMap)), true},
		"in a group":                {"\x0b" + aMap + "\x0c", true},
		"with numbers for keys":     {inField(3, "\x08\x00\x10\x00") + inField(3, "\x08\x01\x10\x00"), true},
		"no fields":                 {"", false},
		"one entry":                 {inField(3, tea), false},
		"two fields, each a pair":   {inField(3, tea) + inField(4, milk), false},
		"a list of texts":           {inField(3, "tea") + inField(3, "milk"), false},
		"a list with a key twice":   {aMap + inField(3, tea), false},
		"a list with a third field": {aMap + inField(3, inField(1, "cup")+"\x10\x01\x18\x01"), false},
		"a list with one field":     {inField(3, inField(1, "cup")) + aMap, false},
		"a message that breaks off": {aMap + "\x0a\x05x", false},
		"a size over all bounds":    {"\x0a" + strings.Repeat("\xff", 9) + "\x01", false},
	} {
		message := []byte(c.message)
		got := Sort(message)
		if got != c.want || !got && string(message) != c.message {
			t.Errorf("%s: got %t and %q", name, got, message)
		}
	}
}

func TestWhatIsTooDeepIsLeftAlone(t *testing.T) {
	message := inField(3, "\x08\x01\x10\x00") + inField(3, "\x08\x00\x10\x00")
	for depth := 1; depth <= maxDepth+1; depth++ {
		if hasMap := Sort([]byte(message)); hasMap != (depth <= maxDepth) {
			t.Fatalf("at depth %d, got %t", depth, hasMap)
		}
		message = inField(1, message)
	}
}

// drawValue returns a tree of maps, lists and texts.
func drawValue(t *rapid.T, depth int) any {
	size := rapid.IntRange(0, 4).Draw(t, "size")
	switch rapid.IntRange(0, min(depth, 2)).Draw(t, "kind") {
	case 1:
		members := map[string]any{}
		for range size {
			members[rapid.StringN(0, 2, -1).Draw(t, "name")] = drawValue(t, depth-1)
		}
		return members
	case 2:
		elements := make([]any, size)
		for i := range elements {
			elements[i] = drawValue(t, depth-1)
		}
		return elements
	default:
		return rapid.StringN(0, 3, -1).Draw(t, "text")
	}
}

func TestEachEncodingOfAMessageSortsToTheSameBytesAndMeaning(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		message, err := structpb.NewStruct(map[string]any{"a": drawValue(t, 4), "b": drawValue(t, 4)})
		if err != nil {
			t.Fatal(err)
		}
		encodings := map[string]bool{}
		for range 8 {
			encoded, err := proto.Marshal(message)
			Sort(encoded)
			var decoded structpb.Struct
			if err != nil || proto.Unmarshal(encoded, &decoded) != nil || !proto.Equal(&decoded, message) {
				t.Fatalf("%v has become %v: %v", message, &decoded, err)
			}
			encodings[string(encoded)] = true
		}
		if len(encodings) != 1 {
			t.Fatalf("there are %d encodings", len(encodings))
		}
	})
}
