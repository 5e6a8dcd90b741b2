package deduphttp

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/dedup/dedup/middleware/internal/digest"
)

// memoryFor returns how many bytes f allocates, and by how many it grows its stack.
func memoryFor(f func()) int {
	// It takes two collections to empty a sync.Pool, whose room would not be counted.
	runtime.GC()
	runtime.GC()
	// A collection would shrink the stack again.
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	var before, after runtime.MemStats
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.ReadMemStats(&before)
		f()
		runtime.ReadMemStats(&after)
	}()
	<-done
	return int(after.TotalAlloc-before.TotalAlloc) + max(0, int(after.StackInuse)-int(before.StackInuse))
}

func TestJSONTakesAtMostTwentyTimesItsSize(t *testing.T) {
	const count, depth = 20_000, 9_998
	repeated := func(open, element, end string) string {
		return open + strings.Repeat(element+",", count) + element + end
	}
	var names, shapes strings.Builder
	for size := range 200 {
		fmt.Fprintf(&shapes, `{%s"%s":0},`, strings.Repeat(`"a":0,`, size%2), strings.Repeat("n", size))
	}
	for i := range count {
		fmt.Fprintf(&names, `"%x":0,`, i)
	}
	for shape, value := range map[string]string{
		"deep objects":    strings.Repeat(`{"":`, depth) + "0" + strings.Repeat("}", depth),
		"deep arrays":     strings.Repeat("[", depth) + strings.Repeat("]", depth),
		"never closed":    strings.Repeat("[", depth),
		"empty objects":   repeated("[", "{}", "]"),
		"empty members":   repeated("{", `"":{}`, "}"),
		"numbers":         repeated("[", "1", "]"),
		"fractions":       repeated("[", "1.5", "]"),
		"large exponents": repeated("[", "1e9999999999", "]"),
		"escapes":         repeated("[", `"\n"`, "]"),
		"lost escapes":    repeated("[", `"\ud800"`, "]"),
		"one string":      `"` + strings.Repeat(`\n`, count) + `"`,
		"case variants":   repeated("{", `"a":0,"A":1`, "}"),
		"new shapes":      "[" + shapes.String() + "0]",
		"only looks full": `"` + strings.Repeat("{},", count) + `"`,
		"not JSON":        strings.Repeat(`{},"":`, count),
		"many names":      `0,` + names.String() + `"\n":0`,
	} {
		body := `{"id":` + value + "}"
		for mode, rule := range map[string]digest.Rule{
			"whole":  {},
			"Fields": {Scope: digest.NamedFields, Fields: []string{"id"}},
		} {
			// The counters are the whole process's, and what else runs can only add to them.
			least := 1 << 30
			for range 3 {
				w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", strings.NewReader(body))
				r.Header.Set("Content-Type", "application/json")
				least = min(least, memoryFor(func() {
					read, _ := readBody(w, r, 1<<20)
					_, _ = digest.Of(r, read, rule)
				}))
			}
			times := float64(least) / float64(len(body))
			if t.Logf("%s, %s: %.1f times", shape, mode, times); times > 20 {
				t.Errorf("%s, %s: that is over 20 times its %d bytes", shape, mode, len(body))
			}
		}
	}
}

func TestALargeBodyTakesLittleMoreThanItsSize(t *testing.T) {
	const limit = 32 << 20
	content := strings.Repeat("0123456789", 1<<20)
	size := len(content)
	for _, tt := range []struct {
		name                 string
		sent, declared, most int
	}{
		{"as declared", size, size, size * 7 / 4}, // io.ReadAll takes over twice the size
		{"a length that is only claimed", 1000, limit, 64 << 10},
		{"under an eighth of what is claimed", limit/8 - 1, limit, limit * 3 / 4},
		{"unpacked by outer middleware", size, size / 2, size * 5},
	} {
		least := 1 << 30
		for range 3 {
			w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", strings.NewReader(content[:tt.sent]))
			r.ContentLength = int64(tt.declared)
			var read []byte
			var err error
			least = min(least, memoryFor(func() { read, err = readBody(w, r, limit) }))
			if err != nil || string(read) != content[:tt.sent] {
				t.Fatalf("%s: read %d bytes, %v", tt.name, len(read), err)
			}
		}
		if t.Logf("%s: %d bytes", tt.name, least); least > tt.most {
			t.Errorf("%s: that is over %d", tt.name, tt.most)
		}
	}
}

func TestAResponseGetsNoRoomBeyondWhatIsReadAhead(t *testing.T) {
	content := strings.Repeat("a", 4<<20)
	least := 1 << 30
	for range 3 {
		resp := &http.Response{ContentLength: int64(len(content)), Body: io.NopCloser(strings.NewReader(content))}
		var err error
		least = min(least, memoryFor(func() { err = readAhead(resp) }))
		read, _ := io.ReadAll(resp.Body)
		if err != nil || string(read) != content {
			t.Fatalf("read %d bytes, %v", len(read), err)
		}
	}
	if least > 1<<20 {
		t.Errorf("reading ahead took %d bytes", least)
	}
}
