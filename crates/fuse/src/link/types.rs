//! One BTF for several objects.
//!
//! Types that are the same all the way down become one. They are found by refining a partition:
//! types start in one class if they look alike, and a class is split while its members refer to
//! types of different classes. Functions and variables are added later, under their new names.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use ebpf_ir::btf::{Btf, Kind, StringOffset, Type};
use ebpf_ir::{Entity, TypeId};

/// Real types settle within a few dozen rounds. Those that take longer are not joined.
const MAX_ROUNDS: usize = 200;

const VOID: TypeId = TypeId(0);

pub(super) struct Types {
    pub btf: Btf,
    strings: HashMap<Vec<u8>, StringOffset>,
    /// By file, then by the file's own id.
    ids: Vec<Vec<TypeId>>,
    /// By file, the tags on each type.
    tags: Vec<HashMap<TypeId, Vec<TypeId>>>,
    /// By new id, the first file that has the type.
    files: Vec<usize>,
}

fn is_declaration(btf: &Btf, id: TypeId) -> bool {
    let declares = |id: TypeId| {
        matches!(btf[id].kind, Kind::Function { .. } | Kind::Variable { .. } | Kind::Section { .. })
    };
    declares(id) || matches!(btf[id].kind, Kind::DeclTag { target, .. } if declares(target))
}

fn references(ty: &Type) -> Vec<TypeId> {
    let mut found = Vec::new();
    ty.clone().visit_types(|id| found.push(*id));
    found
}

/// Gives equal keys equal numbers, in order of first appearance.
fn number<K: Hash + Eq>(keys: impl Iterator<Item = K>) -> (Vec<usize>, usize) {
    let mut numbers = HashMap::new();
    let assign = |key| {
        let next = numbers.len();
        *numbers.entry(key).or_insert(next)
    };
    (keys.map(assign).collect(), numbers.len())
}

/// The class of each type, numbered in order of first appearance.
fn classes(pool: &Btf) -> Vec<usize> {
    let mut edges: Vec<Vec<TypeId>> = pool.types.iter().map(references).collect();
    for (id, ty) in pool.iter() {
        // A tag is part of what its target means.
        if let Kind::DeclTag { target, .. } = ty.kind {
            edges[target.index()].push(id);
        }
    }
    let shapes = pool.iter().map(|(id, ty)| {
        let mut shape = ty.clone();
        shape.visit_types(|id| *id = VOID);
        // Headers disagree on whether `u64` is `long` or `long long`, and nothing else cares.
        if let (Kind::Typedef(_), int @ Kind::Int { .. }) = (&ty.kind, &pool[pool.resolve(id)].kind)
            && is_plain_alias(pool, id)
        {
            edges[id.index()].remove(0);
            return (shape, Some(int));
        }
        (shape, None)
    });
    let (mut classes, mut count) = number(shapes);
    for _ in 0..MAX_ROUNDS {
        let signature = |(class, edges): (&usize, &Vec<TypeId>)| {
            (*class, edges.iter().map(|id| classes[id.index()]).collect::<Vec<_>>())
        };
        let (finer, finer_count) = number(classes.iter().zip(&edges).map(signature));
        if finer_count == count {
            return classes;
        }
        (classes, count) = (finer, finer_count);
    }
    (0..pool.types.len()).collect()
}

/// Whether only typedefs lie between a typedef and the integer that it resolves to.
fn is_plain_alias(btf: &Btf, mut id: TypeId) -> bool {
    while let Kind::Typedef(next) = btf[id].kind {
        id = next;
    }
    matches!(btf[id].kind, Kind::Int { .. })
}

impl Types {
    /// Joins all but the functions and variables of each file.
    pub fn join(files: &[Option<&Btf>]) -> Types {
        let mut types = Types {
            btf: Btf::default(),
            strings: HashMap::new(),
            ids: Vec::new(),
            tags: Vec::new(),
            files: vec![0],
        };
        for (file, btf) in files.iter().enumerate() {
            types.append(file, btf.unwrap_or(&Btf::default()));
        }
        let classes = classes(&types.btf);
        let pool = std::mem::take(&mut types.btf.types);
        let files = std::mem::take(&mut types.files);
        let renumber = |id: &mut TypeId| *id = TypeId::new(classes[id.index()]);
        for ((mut ty, file), &class) in pool.into_iter().zip(files).zip(&classes) {
            if class == types.btf.types.len() {
                ty.visit_types(renumber);
                types.btf.types.push(ty);
                types.files.push(file);
            }
        }
        types.ids.iter_mut().flatten().for_each(renumber);
        types
    }

    fn append(&mut self, file: usize, source: &Btf) {
        let (mut ids, mut tags) = (vec![VOID; source.types.len()], HashMap::<_, Vec<_>>::new());
        let plain = || source.iter().skip(1).filter(|(id, _)| !is_declaration(source, *id));
        for ((id, _), new) in plain().zip(self.btf.types.len()..) {
            ids[id.index()] = TypeId::new(new);
        }
        for (id, ty) in source.iter() {
            if let Kind::DeclTag { target, .. } = ty.kind {
                tags.entry(target).or_default().push(id);
            }
        }
        self.ids.push(ids);
        self.tags.push(tags);
        for (id, _) in plain() {
            self.copy(file, source, id);
            self.files.push(file);
        }
    }

    fn copy(&mut self, file: usize, source: &Btf, id: TypeId) -> TypeId {
        let mut ty = source[id].clone();
        ty.visit_types(|id| *id = self.id(file, *id));
        ty.visit_strings(|offset| *offset = self.string(source.bytes(*offset)));
        self.btf.types.push(ty);
        TypeId::new(self.btf.types.len() - 1)
    }

    pub fn id(&self, file: usize, id: TypeId) -> TypeId {
        self.ids[file][id.index()]
    }

    pub fn string(&mut self, text: &[u8]) -> StringOffset {
        if let Some(&offset) = self.strings.get(text) {
            return offset;
        }
        *self.strings.entry(text.to_vec()).or_insert(self.btf.add_string(text))
    }

    /// Adds a function or variable of a file, with its tags.
    pub fn declare(&mut self, file: usize, source: &Btf, id: TypeId, name: &str) -> TypeId {
        let new = self.copy(file, source, id);
        self.btf[new].name = self.string(name.as_bytes());
        for tag in self.tags[file].get(&id).cloned().unwrap_or_default() {
            let tag = self.copy(file, source, tag);
            self.btf[tag].visit_types(|target| *target = new);
        }
        new
    }

    /// Renames the types of keys, values and variables that share a name with another type, since
    /// generators of skeletons declare those by name. The suffix is one that CO-RE ignores. Returns
    /// the file, the old name and the new one.
    pub fn separate_namesakes(&mut self) -> Vec<(usize, String, String)> {
        let (declared, known_by_name) = (self.declared_types(), self.known_by_name());
        let mut taken: HashSet<String> =
            self.btf.iter().map(|(id, _)| self.btf.name(id).into_owned()).collect();
        let (mut owners, mut renames) = (HashMap::new(), Vec::new());
        for (index, &file) in self.files.iter().enumerate() {
            let id = TypeId::new(index);
            let is_typedef = match self.btf[id].kind {
                Kind::Typedef(_) => true,
                Kind::Struct { .. } | Kind::Union { .. } => false,
                Kind::Enum { .. } | Kind::Enum64 { .. } => false,
                _ => continue,
            };
            let name = self.btf.name(id).into_owned();
            let is_first = *owners.entry((is_typedef, name.clone())).or_insert(file) == file;
            let is_fixed =
                name.starts_with("bpf_") || name.ends_with('_') || known_by_name.contains(&name);
            if is_first || is_fixed || name.is_empty() || !declared.contains(&id) {
                continue;
            }
            // CO-RE ignores only the last suffix.
            let joint = if name.contains("___") { "_" } else { "___" };
            let mut flavors = (file + 1..).map(|number| format!("{name}{joint}{number}"));
            let new = flavors.find(|new| taken.insert(new.clone())).unwrap_or_default();
            self.btf[id].name = self.btf.add_string(&new);
            renames.push((file, name, new));
        }
        renames
    }

    /// A name that stands for the nodes of a list or a tree and for two structures, with the later
    /// one's file. The kernel would take the first for both.
    pub fn ambiguous_node(&self) -> Option<(usize, String)> {
        let tags = self.btf.iter().filter(|(_, ty)| matches!(ty.kind, Kind::DeclTag { .. }));
        let node = |(id, _)| {
            Some(self.btf.name(id).strip_prefix("contains:")?.split(':').next()?.to_owned())
        };
        let (nodes, mut owners): (HashSet<String>, _) =
            (tags.filter_map(node).collect(), HashMap::new());
        self.files.iter().enumerate().find_map(|(index, &file)| {
            let (id, name) = (TypeId::new(index), self.btf.name(TypeId::new(index)));
            let is_node =
                nodes.contains(&*name) && matches!(self.btf[id].kind, Kind::Struct { .. });
            (is_node && *owners.entry(name.to_string()).or_insert(file) != file)
                .then(|| (file, name.into_owned()))
        })
    }

    /// The types that variables, keys and values are made of.
    fn declared_types(&self) -> HashSet<TypeId> {
        let btf = &self.btf;
        let variables = btf.iter().filter(|(_, ty)| matches!(ty.kind, Kind::Variable { .. }));
        let fields = (btf.section_variables(".maps").iter())
            .flat_map(|map| btf.variable_members(map.variable).unwrap_or_default());
        let mut pending: Vec<TypeId> = (variables.map(|(id, _)| id))
            .chain(fields.filter_map(|field| btf.pointee(field.ty)))
            .collect();
        let mut found = HashSet::new();
        while let Some(id) = pending.pop() {
            if found.insert(id) && !matches!(btf[id].kind, Kind::Pointer(_)) {
                pending.extend(references(&btf[id]));
            }
        }
        found
    }

    /// The names that the kernel looks up: what kernel pointers, lists and the arguments of global
    /// functions point to.
    fn known_by_name(&self) -> HashSet<String> {
        let btf = &self.btf;
        let both_names = |id| [btf.name(id).into_owned(), btf.name(btf.resolve(id)).into_owned()];
        let mut names = HashSet::new();
        for (id, ty) in btf.iter() {
            match ty.kind {
                Kind::TypeTag(target) => names.extend(both_names(target)),
                Kind::DeclTag { .. } => names.extend(btf.name(id).split(':').map(str::to_owned)),
                Kind::Function { linkage: 1.., .. } => {
                    let parameters = btf.signature(id).map_or(&[][..], |signature| signature.1);
                    let pointees = parameters.iter().filter_map(|p| btf.pointee(p.ty));
                    names.extend(pointees.flat_map(both_names));
                }
                _ => {}
            }
        }
        names
    }
}
