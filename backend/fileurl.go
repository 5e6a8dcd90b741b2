package backend

import (
	"net/url"
	"regexp"
	"runtime"
	"strings"
)

// fileScheme is the scheme whose URLs name a file, and no host.
const fileScheme = "sqlite"

const (
	fileExample = "sqlite:///var/lib/shop/dedup.db"
	fileAdvice  = "write three slashes and the absolute path, as in " + fileExample
)

var (
	misjoinedParam = regexp.MustCompile(`[&;]\w+=`)
	variable       = regexp.MustCompile(`\$[\w{(]`)
	driveLetter    = regexp.MustCompile(`^[A-Za-z]:[/\\]`)
)

// parseFileURL parses what follows "sqlite://".
func parseFileURL(rest string) (*URL, error) {
	escaped, query, _ := strings.Cut(rest, "?")
	if strings.Contains(rest, "#") || strings.Contains(query, "@") {
		return nil, badURL("write # as %%23, and in a parameter write @ as %%40")
	}
	if misjoinedParam.MatchString(escaped) {
		return nil, badURL("the parameters must start with ?")
	}
	if variable.MatchString(escaped) { // as in a crontab's settings, which no shell reads
		return nil, badURL("nothing expands a variable here; write its value, or %%24 for a $ in a name")
	}
	written, err := url.PathUnescape(escaped)
	if err != nil {
		return nil, badURL("the path has a bad percent-escape; write %% as %%25")
	}
	path, err := absolutePath(written, runtime.GOOS == "windows")
	if err != nil {
		return nil, err
	}
	params, err := parseParams(query)
	if err != nil {
		return nil, err
	}
	return &URL{Scheme: fileScheme, Path: path, Params: params}, nil
}

// absolutePath refuses whatever may have been meant as a relative path. Processes
// that start in different folders would each get a file of their own, and each run the work.
func absolutePath(written string, onWindows bool) (string, error) {
	path := strings.TrimLeft(written, "/") // SQLAlchemy's absolute paths have one slash more
	first, _, hasFolder := strings.Cut(path, "/")
	hasDrive := driveLetter.MatchString(path)
	switch {
	case path == "":
		return "", badURL("sqlite:// needs a file, as in %s", fileExample)
	case path == ":memory:":
		return "", badURL("for a store in memory, write memory://")
	case strings.HasSuffix(path, "/"):
		return "", badURL("the path names a folder; add a file's name, as in %s", fileExample)
	case strings.HasPrefix(path, "~"):
		return "", badURL("nothing expands ~ here; write the absolute path, as in %s", fileExample)
	case onWindows && hasDrive:
		return path, nil
	case onWindows:
		return "", badURL("the path must be absolute and start with a local drive, as in sqlite:///C:/shop/dedup.db")
	case hasDrive:
		return "", badURL("the path has a drive letter, and this is not Windows")
	case path == written || first == "." || first == "..":
		return "", badURL("the path is relative; %s", fileAdvice)
	case !hasFolder: // to SQLAlchemy and others, sqlite:///dedup.db is in the working folder
		return "", badURL("the path has no folder, and is never taken as relative; write the absolute path, as in %s", fileExample)
	}
	return "/" + path, nil
}
