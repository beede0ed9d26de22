from .finding import recipe_path as recipe_path
from .finding import shipped_recipes as shipped_recipes
from .loading import load_recipe as load_recipe
from .schema import Recipe as Recipe
