package digest

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"mime/multipart"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// The tests in this file hold the quick ways to a digest against slow ones, since digests are stored.

var everyRule = []Rule{{}, {Version1: true}, {Scope: NamedFields, Fields: []string{"a"}}, {Scope: NamedFields, Fields: []string{"a.b", "b"}}}

func requestWith(query, contentType string) *http.Request {
	return &http.Request{URL: &url.URL{RawQuery: query}, Header: http.Header{"Content-Type": {contentType}}}
}

// If this sum changes, the retries of some stored requests become mismatches.
func TestDigestsAreThoseOfTheStoredFormat(t *testing.T) {
	const want = "c96dddf365f7ccaf24f404f1baf908ab7ece42f4c1057ae7025c666483f2ffef"
	all := sha256.New()
	w := seededWriter(1)
	for range 10_000 {
		body, contentType := w.request()
		r := requestWith(w.mostly("", "a=1", "a=true", "a=1&a=10e-1", "b=a", "%"), contentType)
		for _, rule := range everyRule {
			d, err := Of(r, []byte(body), rule)
			fmt.Fprintf(all, "%d %t %v\n", d.Sum, d.DiffersInVersion1, err)
		}
		tokens, err := FormValues(r, []byte(body), "a")
		fmt.Fprintln(all, tokens, err)
	}
	if got := fmt.Sprintf("%x", all.Sum(nil)); got != want {
		t.Errorf("the sum of all digests is %s", got)
	}
}

func checkJSON(t rapid.TB, text []byte) {
	for _, ignoresCaseVariants := range []bool{true, false} {
		e, r := newJSONEncoder(ignoresCaseVariants), reference{ignoresCaseVariants: ignoresCaseVariants}
		got := e.encode(text)
		isValid := json.Valid(text)
		if (got != nil) != isValid || validJSON(text) != isValid {
			t.Fatalf("%q became %q, and json.Valid says %t", text, got, isValid)
		}
		if isValid && (!bytes.Equal(got, r.encode(text)) || e.hasCaseVariants != r.hasCaseVariants) {
			t.Fatalf("%q became %q, want %q", text, got, r.encode(text))
		}
		e.release()
	}
}

func checkURLEncoded(t rapid.TB, body string) {
	got, err := parseURLEncoded([]byte(body))
	want, wantErr := url.ParseQuery(body)
	if !reflect.DeepEqual(got, want) || (err == nil) != (wantErr == nil) {
		t.Fatalf("%.200q became %.200q, %v, want %.200q, %v", body, got, err, want, wantErr)
	}
}

func checkUpload(t rapid.TB, body, boundary string) (isPlain bool) {
	got, isPlain := parsePlainUpload([]byte(body), boundary)
	if !isPlain {
		return false
	}
	parsed, err := multipart.NewReader(strings.NewReader(body), boundary).ReadForm(int64(len(body)))
	if err != nil {
		t.Fatalf("%.500q counts as plain, and gives %v", body, err)
	}
	p := &payload{kind: bodyForm, mediaType: typeMultipart, params: map[string]string{"boundary": boundary}, body: []byte(body), form: formOf(parsed)}
	if rest := p.remainder(); len(rest) > 0 {
		t.Fatalf("%q counts as plain, and has a remainder in %q", body, slices.Sorted(maps.Keys(rest)))
	}
	encoded, _ := appendForm(nil, got)
	want, _ := appendForm(nil, p.form)
	if !bytes.Equal(encoded, want) {
		t.Fatalf("%q became %q, want %q", body, encoded, want)
	}
	return true
}

func TestTheQuickParsersAgreeWithTheSlowOnes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := seededWriter(rapid.Uint64().Draw(t, "seed"))
		for range 30 {
			checkJSON(t, []byte(w.damaged(w.json(3))))
			checkURLEncoded(t, w.damaged(w.urlEncoded()))
			body, boundary := w.upload()
			checkUpload(t, w.damaged(body), boundary)
		}
	})
}

func FuzzTheQuickParsers(f *testing.F) {
	w := seededWriter(2)
	for range 20 {
		f.Add(w.json(2), "")
		f.Add(w.urlEncoded(), "")
		body, boundary := w.upload()
		f.Add(body, boundary)
	}
	f.Fuzz(func(t *testing.T, body, boundary string) {
		checkJSON(t, []byte(body))
		checkURLEncoded(t, body)
		checkUpload(t, body, boundary)
	})
}

func TestEachByteEndsAStringAsInTheStandardLibrary(t *testing.T) {
	for c := range 256 {
		for before := range 10 {
			checkJSON(t, slices.Concat([]byte(`"`), bytes.Repeat([]byte{'!'}, before), []byte{byte(c)}, []byte(`n] and more"`)))
		}
	}
}

func TestTheLimitOnFieldsIsThatOfNetURL(t *testing.T) {
	for _, setting := range []string{"", "urlmaxqueryparams=5", "urlmaxqueryparams=0"} {
		t.Setenv("GODEBUG", setting)
		for _, fields := range []int{3, 4, 5, 6, 10_000, 10_001} {
			checkURLEncoded(t, strings.Repeat("a=1&", fields-1)+"b=2")
		}
	}
}

func TestAPlainUploadIsWithinTheLimitsOfPackageMultipart(t *testing.T) {
	const headers = "Content-Type: a/b\r\nContent-Length: 1\r\nContent-Transfer-Encoding: binary\r\n"
	part := "--b\r\n" + headers + `Content-Disposition: form-data; name="` + strings.Repeat("n", maxPlainHead-200) + `"; filename="f"` + "\r\n\r\nx\r\n"
	if !checkUpload(t, strings.Repeat(part, maxPlainParts)+"--b--", "b") {
		t.Error("the largest plain upload does not count as one")
	}
	checkUpload(t, strings.Repeat(part, maxPlainParts+1)+"--b--", "b")
}

func TestTheUploadsOfUsualClientsArePlain(t *testing.T) {
	for client, head := range map[string]string{
		"a browser":     "Content-Disposition: form-data; name=\"f\"; filename=\"é.png\"\r\nContent-Type: image/png",
		"no file given": "Content-Disposition: form-data; name=\"f\"; filename=\"\"\r\nContent-Type: application/octet-stream",
		"OkHttp":        "Content-Disposition: form-data; name=\"a\"\r\nContent-Length: 4",
		"Apache":        "Content-Disposition: form-data; name=\"a\"\r\nContent-Type: text/plain; charset=ISO-8859-1\r\nContent-Transfer-Encoding: 8bit",
		".NET":          "Content-Type: image/png\r\nContent-Disposition: form-data; name=f; filename=a.png; filename*=utf-8''a.png",
	} {
		if !checkUpload(t, "--b\r\n"+head+"\r\n\r\ntext\r\n--b--\r\n", "b") {
			t.Errorf("%s: the upload takes the slow way", client)
		}
	}
}

func TestNoUploadIsPlainUnderLowerLimitsOfPackageMultipart(t *testing.T) {
	cached := hasRoomForPlainUploads
	t.Cleanup(func() { hasRoomForPlainUploads = cached })
	hasRoomForPlainUploads = tryLargestPlainUpload
	const part = "--b\r\nContent-Disposition: form-data; name=a; filename=f\r\nContent-Type: a/b\r\n\r\nx\r\n"
	for _, setting := range []string{"multipartmaxparts=2", "multipartmaxheaders=4"} {
		t.Setenv("GODEBUG", setting)
		checkUpload(t, strings.Repeat(part, 3)+"--b--", "b")
	}
}

func TestTheRoomOfALargeBodyIsNotKept(t *testing.T) {
	for _, text := range []string{`"` + strings.Repeat("a", maxIdleData) + `"`, "{" + strings.Repeat(`"":0,`, maxIdleMembers) + `"":0}`} {
		large := newJSONEncoder(false)
		large.encode([]byte(text))
		large.release()
		if newJSONEncoder(false) == large {
			t.Errorf("the encoder of %.10s... is used again", text)
		}
	}
}
