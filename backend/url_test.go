package backend_test

import (
	"errors"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/dedup/dedup/backend"
)

func TestParseURL(t *testing.T) {
	none := map[string]string{}
	for raw, want := range map[string]backend.URL{
		"memory://":                   {Scheme: "memory", Params: none},
		" REDIS://host:1/2/ \n":       {Scheme: "redis", Hosts: []string{"host:1"}, Path: "2", Params: none},
		"zk://a:1, b,[::1]:3/x/y":     {Scheme: "zk", Hosts: []string{"a:1", "b", "[::1]:3"}, Path: "x/y", Params: none},
		"s://u%3Ax:p%2F:@+@h":         {Scheme: "s", Username: "u:x", Password: "p/:@+", Hosts: []string{"h"}, Params: none},
		"s+t://h?a=1&b=%2Fx+;&a=1&c=": {Scheme: "s+t", Hosts: []string{"h"}, Params: map[string]string{"a": "1", "b": "/x+;", "c": ""}},
	} {
		if got, err := backend.ParseURL(raw); err != nil || !reflect.DeepEqual(*got, want) {
			t.Errorf("ParseURL(%q) = %+v, %v; want %+v", raw, got, err, want)
		}
	}
}

func TestParseURLNamesTheCauseAndNotThePassword(t *testing.T) {
	for raw, cause := range map[string]string{
		"":                           "empty",
		"localhost:6379":             "scheme",
		"user:SECRET@host://":        "scheme",
		"redis://:SECRET/x@host":     "percent-encode",
		"redis://:x?SECRET@host":     "percent-encode",
		"redis://:SECRET#x@host":     "percent-encode",
		"redis://:SECRET%zz@host":    "percent-escape",
		"redis://user:SECRET":        "host 1",
		"redis://a,,b":               "host 2",
		"redis://::1":                "[ipv6]",
		"redis://a,b:65536":          "port of host 2",
		"redis://a:0":                "port of host 1",
		"redis://a/%zz":              "path",
		"redis://a?password=SECRET%": "percent-escape",
		"redis://a?x=1&x=SECRET":     "twice",
	} {
		_, err := backend.ParseURL(raw)
		if !errors.Is(err, backend.ErrInvalid) || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("ParseURL(%q) = %v; want ErrInvalid about %q", raw, err, cause)
		}
	}
}

func TestAnyEscapedCredentialsSurvive(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		user, password := rapid.String().Draw(t, "user"), string(rapid.SliceOf(rapid.Byte()).Draw(t, "password"))
		u, err := backend.ParseURL("s://" + url.UserPassword(user, password).String() + "@a,b/c")
		if err != nil || u.Username != user || u.Password != password || len(u.Hosts) != 2 {
			t.Fatalf("got %+v, %v", u, err)
		}
	})
}

func TestAddrsAddsTheDefaultPort(t *testing.T) {
	u := backend.URL{Hosts: []string{"a", "b:1", "[::1]", "[::1]:2"}}
	if got, err := u.Addrs(9); err != nil || !slices.Equal(got, []string{"a:9", "b:1", "[::1]:9", "[::1]:2"}) {
		t.Errorf("Addrs = %v, %v", got, err)
	}
	if _, err := new(backend.URL).Addrs(9); !errors.Is(err, backend.ErrInvalid) {
		t.Errorf("Addrs without a host = %v", err)
	}
}
