package backend

import (
	"fmt"
	"net"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/dedup/dedup/internal/param"
)

// A URL is a parsed store URL, with percent-escapes decoded:
//
//	scheme://[username[:password]@][host[:port][,host[:port]]...][/path][?name=value[&...]]
//
// In a PostgreSQL URL, a host may also be the percent-encoded directory of a Unix socket.
// Hosts has it in brackets, like an IPv6 address, since it too may hold colons.
//
// A SQLite URL has only a path and parameters. Its Path is the file's absolute path.
type URL struct {
	Scheme   string // in lower case
	Username string
	Password string
	Hosts    []string // each "host" or "host:port"; see [URL.Addrs]
	Path     string   // without leading and trailing slashes
	Params   map[string]string

	// MustExist is set for the previous store of a move. An opener that would make a new, empty store refuses instead, if it can tell.
	MustExist bool
}

var (
	schemePattern     = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+.-]*$`)
	hostPattern       = regexp.MustCompile(`^(?:[\pL\pN_.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]+))?$`)
	misjoinedPrevious = regexp.MustCompile(`[?;,\s]` + param.Previous + `=`)
	socketPattern     = regexp.MustCompile(`^(%2[Ff].*?)(?::([0-9]+))?$`)
)

// ParseURL parses a store URL. Unlike [url.Parse] it accepts any list of hosts,
// and its errors quote nothing, since any part of a mistyped URL may be a password.
//
// It takes off the quotes and the byte order mark that an env file may leave, and reads
// valkey:// as redis:// and mariadb:// as mysql://, unless a store has registered those.
func ParseURL(raw string) (*URL, error) {
	raw = unwrap(raw)
	u, err := parseURL(raw)
	if err != nil {
		return nil, adviseOn(raw, err)
	}
	return u, nil
}

func unwrap(raw string) string {
	raw = strings.TrimSpace(strings.TrimPrefix(raw, "\ufeff"))
	for _, quote := range []string{`"`, `'`} {
		rest, opens := strings.CutPrefix(raw, quote)
		inside, closes := strings.CutSuffix(rest, quote)
		if opens && closes {
			return strings.TrimSpace(inside)
		}
	}
	return raw
}

func parseURL(raw string) (*URL, error) {
	if raw == "" {
		return nil, badURL("it is empty; try memory:// or redis://host:6379")
	}
	scheme, rest, ok := strings.Cut(raw, "://")
	if !ok || !schemePattern.MatchString(scheme) {
		return nil, badURL("it must start with a scheme, such as redis://")
	}
	if strings.EqualFold(scheme, fileScheme) {
		return parseFileURL(rest)
	}
	rest, query, _ := strings.Cut(rest, "?")
	authority, path, _ := strings.Cut(rest, "/")
	if strings.Contains(raw, "#") || strings.Contains(path+query, "@") {
		return nil, badURL("percent-encode the characters / ? # @ in passwords and parameters")
	}
	if strings.Contains(path, "=") {
		return nil, badURL("the parameters must start with ?")
	}

	u := &URL{Scheme: resolveAlias(strings.ToLower(scheme))}
	var err error
	if at := strings.LastIndex(authority, "@"); at >= 0 {
		u.Username, u.Password, err = parseUserinfo(authority[:at])
		if err != nil {
			return nil, err
		}
		authority = authority[at+1:]
	}
	u.Hosts, err = parseHosts(authority, bundled[u.Scheme] == "postgres")
	if err != nil {
		return nil, err
	}
	u.Path, err = url.PathUnescape(strings.Trim(path, "/"))
	if err != nil {
		return nil, badURL("the path has a bad percent-escape")
	}
	u.Params, err = parseParams(query)
	if err != nil {
		return nil, err
	}
	return u, nil
}

// Addrs returns the hosts as "host:port", with defaultPort where the URL names
// none. A URL without a host is an error.
func (u *URL) Addrs(defaultPort int) ([]string, error) {
	if len(u.Hosts) == 0 {
		return nil, badURL("%s:// needs a host", u.Scheme)
	}
	addrs := make([]string, len(u.Hosts))
	for i, host := range u.Hosts {
		if _, _, err := net.SplitHostPort(host); err != nil {
			host += ":" + strconv.Itoa(defaultPort)
		}
		addrs[i] = host
	}
	return addrs, nil
}

func parseUserinfo(userinfo string) (username, password string, err error) {
	username, password, _ = strings.Cut(userinfo, ":")
	username, err = url.PathUnescape(username)
	if err == nil {
		password, err = url.PathUnescape(password)
	}
	if err != nil {
		return "", "", badURL("the user or password has a bad percent-escape; write %% as %%25")
	}
	return username, password, nil
}

func parseHosts(list string, takesSockets bool) ([]string, error) {
	if list == "" {
		return nil, nil
	}
	var hosts []string
	for host := range strings.SplitSeq(list, ",") {
		host = strings.TrimSpace(host)
		match := hostPattern.FindStringSubmatch(host)
		if socket := socketPattern.FindStringSubmatch(host); socket != nil && takesSockets {
			dir, err := url.PathUnescape(socket[1])
			if err != nil || strings.ContainsAny(dir, "[],") {
				return nil, badURL("host %d has a bad percent-escape, a bracket or a comma", len(hosts)+1)
			}
			host = "[" + dir + "]" + strings.TrimPrefix(host, socket[1])
			match = socket[1:] // so that the port is at index 1 here too
		}
		if match == nil {
			return nil, badURL("host %d is not of the form host, host:port or [ipv6]:port", len(hosts)+1)
		}
		if port, err := strconv.ParseUint(match[1], 10, 16); match[1] != "" && (err != nil || port == 0) {
			return nil, badURL("the port of host %d is not between 1 and 65535", len(hosts)+1)
		}
		hosts = append(hosts, host)
	}
	return hosts, nil
}

// parseParams leaves a plus sign as it is, since generated passwords are full of them.
func parseParams(query string) (map[string]string, error) {
	params := map[string]string{}
	for pair := range strings.FieldsFuncSeq(query, func(r rune) bool { return r == '&' }) {
		name, escaped, _ := strings.Cut(pair, "=")
		// The previous URL's parameters after the first would be taken for this URL's.
		if name == param.Previous && strings.Contains(escaped, "?") {
			return nil, badURL("percent-encode the whole URL in the parameter previous")
		}
		// No move would take place, and the old URL would go to the server as part of this value.
		if name != param.Previous && misjoinedPrevious.MatchString(escaped) {
			return nil, badURL("join previous to the other parameters with &")
		}
		value, err := url.PathUnescape(escaped)
		if err != nil {
			return nil, badURL("a parameter has a bad percent-escape; write %% as %%25")
		}
		switch earlier, given := params[name]; {
		case !given || earlier == value:
		case name == "addr": // which is how go-redis lists its hosts
			value = earlier + "," + value
		default:
			return nil, badURL("a parameter is given twice with different values")
		}
		params[name] = value
	}
	return params, nil
}

func badURL(format string, args ...any) error {
	return fmt.Errorf("%w: store URL: %s", ErrInvalid, fmt.Sprintf(format, args...))
}
