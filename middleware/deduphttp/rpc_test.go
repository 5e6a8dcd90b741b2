package deduphttp_test

import (
	"bytes"
	"compress/gzip"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/dedup/dedup/middleware/deduphttp"
)

// integration/connect has the tests with a real client of Connect.

const (
	protoEntry = "\x0a\x05\x0a\x01a\x10\x01"
	protoMap   = protoEntry + "\x0a\x05\x0a\x01b\x10\x02"
)

func connectCall(body string, headers ...string) *http.Request {
	return post("/shop.Orders/Place", body, append([]string{
		"Idempotency-Key", "k", "Content-Type", "application/proto", "Connect-Protocol-Version", "1", "User-Agent", "connect-go/1.21.1",
	}, headers...)...)
}

func packedCall(message string) *http.Request {
	var body bytes.Buffer
	w := gzip.NewWriter(&body)
	_, _ = w.Write([]byte(message))
	_ = w.Close()
	return connectCall(body.String(), "Content-Encoding", "gzip")
}

func TestWhichCallsOfConnectCannotBeCompared(t *testing.T) {
	for _, mode := range []string{"idempotency", "lock"} {
		for name, c := range map[string]struct {
			r         *http.Request
			isRefused bool
		}{
			"a map":                       {connectCall(protoMap), true},
			"a packed map":                {packedCall(protoMap), true},
			"a map that is unpacked":      {connectCall(protoMap, "Content-Encoding", "gzip"), true},
			"an unknown compression":      {connectCall(protoEntry, "Content-Encoding", "br"), true},
			"too much to unpack":          {packedCall(strings.Repeat("\x00", 4<<20+1)), true},
			"no map":                      {connectCall(protoEntry), false},
			"no map, packed":              {packedCall(protoEntry), false},
			"no body":                     {connectCall(""), false},
			"JSON":                        {connectCall(`{"a":1,"b":2}`, "Content-Type", typeJSON, "Content-Encoding", "br"), false},
			"a map from a browser":        {connectCall(protoMap, "User-Agent", "Mozilla/5.0"), false},
			"a map from Node":             {connectCall(protoMap, "User-Agent", "connect-es/2.1.2"), false},
			"protobuf that is no Connect": {connectCall(protoMap, "Connect-Protocol-Version", ""), false},
		} {
			s := newSite(t)
			modes[mode](s)
			w := httptest.NewRecorder()
			s.ServeHTTP(w, c.r)
			isRefused := w.Code == http.StatusUnsupportedMediaType && w.Header().Get("Dedup-Refusal") == string(deduphttp.ProblemUnsupportedProtocol) &&
				strings.Contains(w.Body.String(), "dedupconnect.NewInterceptor")
			if isRefused != c.isRefused || (s.runs.Load() == 0) != c.isRefused {
				t.Errorf("%s, %s: %d %s", mode, name, w.Code, w.Body)
			}
		}
	}
}

func TestAModeThatComparesNoBodyTakesAMapOfConnect(t *testing.T) {
	for name, protect := range map[string]func(*site) func(http.Handler) http.Handler{
		"CompareFields": func(s *site) func(http.Handler) http.Handler {
			return deduphttp.Idempotency(s.g, user, deduphttp.CompareFields())
		},
		"RouteOnly": func(s *site) func(http.Handler) http.Handler {
			return deduphttp.Lock(s.g, user, "pay", deduphttp.RouteOnly())
		},
	} {
		onSite(t, func(s *site) {
			s.protect = protect(s)
			for range 2 {
				s.ServeHTTP(httptest.NewRecorder(), connectCall(protoMap))
			}
			if s.runs.Load() != 1 {
				t.Errorf("%s: %d runs", name, s.runs.Load())
			}
		})
	}
}
