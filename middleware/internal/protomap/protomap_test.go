package protomap

import (
	"encoding/binary"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// inField returns the encoding of a field with a size.
func inField(number byte, content string) string {
	return string(binary.AppendUvarint([]byte{number<<3 | sized}, uint64(len(content)))) + content
}

func TestWhatMayHoldAMap(t *testing.T) {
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
		if got := MayHold([]byte(c.message)); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestWhatIsTooDeepToSearchMayHoldAMap(t *testing.T) {
	message := []byte(inField(1, inField(1, "")))
	if mayHold(message, 3) || !mayHold(message, 2) {
		t.Fail()
	}
}

func TestOtherBytesInAFieldDoNotHideAMap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		noise := string(rapid.SliceOf(rapid.Byte()).Draw(t, "noise"))
		entry := func(key string) string { return inField(3, inField(1, key)+inField(2, noise)) }
		if !MayHold([]byte(inField(1, noise) + entry("a") + entry("b"))) {
			t.Fail()
		}
	})
}
