// Finds a hub repository's files, pinned to one commit.

import { isRecord } from "../arguments.js";
import { HalfbyteError } from "../errors.js";
import type { Place } from "../protocol.js";
import type { Client } from "./client.js";
import { unexpected } from "./http.js";
import type { Keeper } from "./keeper.js";
import type { Site } from "./remote.js";

type Repository = Extract<Place, { kind: "hub" }>;

export async function pin(place: Repository, client: Client, keeper: Keeper): Promise<Site> {
  const { name, repository, revision, endpoint, token } = place;
  const url = `${endpoint}/api/models/${repository}/revision/${encodeURIComponent(revision)}`;
  const json = await keeper.current(url, isCommit(revision), async (hurried) => {
    const reply = await client.send({ url, token, hurried });
    if (reply.status === 404) {
      throw new HalfbyteError("not-found", `${name}: ${endpoint} has no such model or revision; check the name`);
    }
    if (reply.status !== 200) throw unexpected(url, reply);
    // Before it replaces what is cached.
    parse(url, reply.body);
    return reply.body;
  });
  const { commit, files } = parse(url, json);
  return { client, base: `${endpoint}/${repository}/resolve/${commit}`, token, files };
}

function isCommit(revision: unknown): revision is string {
  return typeof revision === "string" && /^[0-9a-f]{40}$/.test(revision);
}

function parse(url: string, json: Uint8Array | undefined): { commit: string; files: Set<unknown> } {
  let listing: unknown;
  try {
    listing = JSON.parse(new TextDecoder().decode(json));
  } catch {
    // A captive portal answers everything with its own page, which is as good as having no network.
  }
  if (!isRecord(listing) || !isCommit(listing.sha) || !Array.isArray(listing.siblings)) {
    throw new HalfbyteError("network", `${url}: the answer is not a list of files; check \`endpoint\` and any proxy`);
  }
  return { commit: listing.sha, files: new Set(listing.siblings.filter(isRecord).map((file) => file.rfilename)) };
}
