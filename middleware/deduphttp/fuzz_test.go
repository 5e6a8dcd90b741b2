package deduphttp

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"net/url"
	"reflect"
	"testing"
)

// Any request has a digest, the same each time, and another one with another parameter.
func FuzzDigest(f *testing.F) {
	const upload = "--b\r\nContent-Disposition: form-data; name=\"a\"; filename=\"f\"\r\n\r\ntext\r\n--b--\r\n"
	f.Add("a=1&b=2", "application/json; charset=utf-8", []byte("\ufeff"+`{"a":{"b":[1e3,"\ud800"]},"a":null}`), "a.b")
	f.Add("%", "application/x-www-form-urlencoded", []byte("a=1&a=2;b"), "a")
	f.Add("", "multipart/form-data; boundary=b", []byte(upload), "a")
	f.Add("a", `multipart/mixed; boundary="b"; x`, []byte(upload[:40]), "")
	f.Add("", "", []byte("[1e99999999999999999999]"), "0")
	f.Fuzz(func(t *testing.T, query, contentType string, body []byte, field string) {
		digest := func(query string) []byte {
			r := &http.Request{URL: &url.URL{RawQuery: query}, Header: http.Header{"Content-Type": {contentType}}}
			p, err := payloadOf(&request{Request: r, body: bytes.Clone(body)})
			if err != nil {
				t.Fatal(err)
			}
			if _, err := p.digestOf([]string{field}); err != nil && reflect.TypeOf(err) != reflect.TypeFor[*Problem]() {
				t.Errorf("a field gave %v, which is not for the client", err)
			}
			sum, err := p.digest()
			if err != nil {
				t.Fatal(err)
			}
			return sum
		}
		if first := digest(query); !bytes.Equal(first, digest(query)) || bytes.Equal(first, digest(query+"&more=1")) {
			t.Error("the digest changes by itself, or misses a parameter")
		}
	})
}

// A stored response is refused, or can be replayed and stored again.
func FuzzResponse(f *testing.F) {
	golden := (&response{status: http.StatusCreated, header: []headerChange{{opClear, "A", ""}, {opAdd, "A", "\n"}}, body: []byte("\nbody")}).encode()
	for _, seed := range [][]byte{golden, golden[:6], {1, 0, 99, '\n'}, {1, 0, 200, '+', 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 1}, nil} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		r, err := decodeResponse(data)
		if err != nil {
			return
		}
		r.replay(httptest.NewRecorder())
		if again, err := decodeResponse(r.encode()); !reflect.DeepEqual(again, r) {
			t.Errorf("%+v became %+v, %v", r, again, err)
		}
	})
}
