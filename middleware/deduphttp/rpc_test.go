package deduphttp_test

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
	"strings"
	"testing"
)

// integration/connect has the tests with a real client of Connect.

const (
	entryA = "\x0a\x05\x0a\x01a\x10\x01"
	entryB = "\x0a\x05\x0a\x01b\x10\x02"
	textA  = "\x12\x01a"
	textB  = "\x12\x01b"
)

func connectCall(body string, headers ...string) *http.Request {
	return post("/shop.Orders/Place", body, append([]string{
		"Idempotency-Key", "k", "Content-Type", "application/proto", "Connect-Protocol-Version", "1",
	}, headers...)...)
}

func packedCall(message string) *http.Request {
	var body bytes.Buffer
	w := gzip.NewWriter(&body)
	_, _ = w.Write([]byte(message))
	_ = w.Close()
	return connectCall(body.String(), "Content-Encoding", "gzip")
}

func TestWhichCallsOfConnectAreTheSame(t *testing.T) {
	filler := "\x1a\x80\x80\x40" + strings.Repeat("\x00", 1<<20)
	for mode, duplicate := range map[string]string{"idempotency": "200 replayed", "lock": "409"} {
		for name, c := range map[string]struct {
			first, second *http.Request
			isSame        bool
		}{
			"a map in another order":      {connectCall(entryB + entryA), connectCall(entryA + entryB), true},
			"the same, packed":            {packedCall(entryB + entryA), packedCall(entryA + entryB), true},
			"the same, and unpacked":      {connectCall(entryB+entryA, "Content-Encoding", "gzip"), connectCall(entryA+entryB, "Content-Encoding", "gzip"), true},
			"too much to unpack":          {packedCall(entryB + entryA + filler), packedCall(entryA + entryB + filler), false},
			"an unknown compression":      {connectCall(entryB+entryA, "Content-Encoding", "br"), connectCall(entryA+entryB, "Content-Encoding", "br"), false},
			"another value":               {connectCall(entryA + entryB), connectCall(entryA + strings.Replace(entryB, "\x02", "\x03", 1)), false},
			"a list in another order":     {connectCall(textA + textB), connectCall(textB + textA), false},
			"a client that is no Connect": {connectCall(entryB+entryA, "Connect-Protocol-Version", ""), connectCall(entryA+entryB, "Connect-Protocol-Version", ""), false},
		} {
			s := newSite(t)
			modes[mode](s)
			s.want(c.first, "200 run 1")
			got := describe(s.send(c.second))
			if strings.HasPrefix(got, duplicate) != c.isSame {
				t.Errorf("%s, %s: %s", mode, name, got)
			}
			isMismatchOfConnect := strings.HasPrefix(got, "422") && c.second.Header.Get("Connect-Protocol-Version") != ""
			if strings.Contains(got, "dedupconnect.NewInterceptor") != isMismatchOfConnect {
				t.Errorf("%s, %s: %s", mode, name, got)
			}
		}
	}
}

func TestTheHandlerGetsAMapOfConnectAsItWasSent(t *testing.T) {
	onSite(t, func(s *site) {
		modes["idempotency"](s)
		s.work = func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }
		s.want(connectCall(entryB+entryA), "200 "+entryB+entryA+"$")
	})
}

// Format version 1 digested each message as it was sent, as it still does for a client that is no Connect.
func TestARetryOfConnectFindsARecordOfVersion1(t *testing.T) {
	for _, call := range []func() *http.Request{
		func() *http.Request { return connectCall(entryB + entryA) },
		func() *http.Request { return packedCall(entryA + entryB) },
		func() *http.Request { return packedCall(textB + textA) },
	} {
		onSite(t, func(s *site) {
			modes["idempotency"](s)
			earlier := call()
			earlier.Header.Del("Connect-Protocol-Version")
			s.want(earlier, "200 run 1")
			s.want(call(), "200 replayed run 1")
		})
	}
}
